"""The rounding and the digests of docs/rounding.md in NumPy, sharing no code with the product."""

import ml_dtypes
import numpy as np
import xxhash

U64 = np.uint64
LOW = U64(0xFFFFFFFF)


def dithers(name, seed, tick, indices):
    key = xxhash.xxh64_intdigest(name.encode(), seed)
    k0, k1 = key & 0xFFFFFFFF, key >> 32
    block = indices // U64(8)
    c0, c1 = block & LOW, block >> U64(32)
    c2, c3 = np.full_like(block, tick & 0xFFFFFFFF), np.full_like(block, tick >> 32)
    for _ in range(10):
        p0, p1 = c0 * U64(0xD2511F53), c2 * U64(0xCD9E8D57)
        c0, c1 = (p1 >> U64(32)) ^ c1 ^ U64(k0), p1 & LOW
        c2, c3 = (p0 >> U64(32)) ^ c3 ^ U64(k1), p0 & LOW
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    word = np.choose((indices % U64(8) // U64(2)).astype(int), [c0, c1, c2, c3])
    return (word >> (indices % U64(2) * U64(16))) & U64(0xFFFF)


def stochastic(masters, name, *, seed=0, tick=0, first=0):
    """The bf16 bits of finite float32 `masters`, as uint16."""
    bits = np.array(masters, order="C").view(np.uint32).astype(U64).ravel()
    r = dithers(name, seed, tick, np.arange(bits.size, dtype=U64) + U64(first))
    magnitude = np.minimum(((bits & U64(0x7FFFFFFF)) + r) >> U64(16), U64(0x7F7F))
    return (magnitude | (bits >> U64(31) << U64(15))).astype(np.uint16).reshape(masters.shape)


def exponent(masters):
    return next(e for e in range(-100, 128) if np.abs(masters).max() <= 224 * 2.0**e)


def fp8(masters, name, exponent, *, seed=0, tick=0):
    """The stochastic e4m3 values of finite float32 `masters`, which 2**exponent multiplies."""
    x = np.abs(masters.astype(np.float64)) / 2.0**exponent
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, -6) - 3)
    r = dithers(name, seed, tick, np.arange(x.size, dtype=U64)).reshape(x.shape)
    magnitude = np.minimum((np.floor(x / step * 65536) + r) // 65536 * step, 448)
    return np.copysign(magnitude, masters).astype(ml_dtypes.float8_e4m3fn)


def lane_weight(j):
    x = (j + 1) * 0x9E3779B1 % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return (x ^ x >> 16) * 2**11 % 2**32 + 2 * j + 1


def block_weight(b):
    x = (b + 0x9E3779B97F4A7C15) % 2**53
    x = (x ^ x >> 27) * 0xBF58476D1CE4E5B9 % 2**53
    x = (x ^ x >> 26) * 0x94D049BB133111EB % 2**53
    return (x ^ x >> 28) * 2**11 + 1


def digest(elements, first=0):
    terms = (
        (int(v) + 1) * lane_weight(i % 1024) * block_weight(i // 1024)
        for i, v in enumerate(elements, first)
    )
    return sum(terms) % 2**128


def model_digest(tensors):
    """From names to (dtype's name, shape, digest)."""

    def number(value):
        return value.to_bytes(8, "little")

    def text(value):
        return number(len(value.encode())) + value.encode()

    record = b""
    for name in sorted(tensors, key=str.encode):
        dtype, shape, tensor_digest = tensors[name]
        record += text(name) + text(dtype) + number(len(shape)) + b"".join(map(number, shape))
        record += tensor_digest.to_bytes(16, "little")
    return xxhash.xxh3_128_hexdigest(record)
