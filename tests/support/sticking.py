"""The sticking figures of docs/statistics.md in NumPy, sharing no code with the product."""

import numpy as np
import xxhash

from support import contract
from support.weights import BF16


def sample_of(name, size, every):
    """The sampled indices of a tensor."""
    key = np.uint64(xxhash.xxh64_intdigest(name.encode(), 0))
    slots = np.arange(-(-size // every), dtype=np.uint64)
    x = key + slots * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    indices = np.array([k * every + (int(bits) * every >> 64) for k, bits in enumerate(x)])
    return indices[indices < size]


def served(masters, name, mode, step, seed=0):
    if mode == "fp16":
        return masters.astype(np.float16).astype(np.float64)
    if mode == "nearest":
        return nearest(masters)
    bits = contract.stochastic(masters, name, seed=seed, tick=step if mode == "stochastic" else 0)
    return bits.view(BF16).astype(np.float64)


def nearest(masters):
    return masters.astype(BF16).astype(np.float64)


def bf16_step(values):
    return 2.0 ** (np.floor(np.log2(np.maximum(np.abs(values), 2.0**-126))) - 7)


class History:
    """A run's base, previous and current versions: each a step, and names to masters."""

    def __init__(self, versions, mode, every, seed=0):
        self.exact, self.sampled = {}, {}
        for name, array in versions[0][1].items():
            w = [tensors[name].ravel() for _, tensors in versions]
            q = [served(m, name, mode, v[0], seed) for m, v in zip(w, versions, strict=True)]
            rows = np.array([*w, *q, *map(nearest, w)], np.float64)
            own = min(max(array.size // 64, 1), every)
            picked = rows[:, sample_of(name, array.size, own)]
            self.exact[name] = rows
            self.sampled[name] = np.vstack([picked, np.full(picked.shape[1], own)])

    def figures(self, names):
        w0, w1, w, q0, q1, q, n0, n1, n, weight = np.hstack([self.sampled[one] for one in names])
        whole = np.hstack([self.exact[one] for one in names])
        dw, error = w - w0, (q - w) / bf16_step(w)
        found = {
            "weights": whole.shape[1],
            "sampled": len(w),
            "changed": np.mean(whole[4] != whole[5]),
            "on_grid": np.mean(whole[2] == whole[8]),
            "update_delivered": np.sum(weight * (q - q0) * dw) / np.sum(weight * dw**2),
            "update_delivered_nearest": np.sum(weight * (n - n0) * dw) / np.sum(weight * dw**2),
            "rounding_error_rms": np.average(error**2, weights=weight) ** 0.5,
        }
        for name, values, among in [
            ("master_moved", w != w0, w == w),
            ("stuck", q == q0, w != w0),
            ("stuck_nearest", n == n0, w != w0),
            ("master_moved_last", w != w1, w == w),
            ("stuck_last", q == q1, w != w1),
            ("stuck_nearest_last", n == n1, w != w1),
            ("rounding_error_mean", error, w == w),
        ]:
            x, k = values[among], weight[among]
            found[name] = np.average(x, weights=k)
            found[f"{name}_stderr"] = np.sum(k * (k - 1) * (x - found[name]) ** 2) ** 0.5 / k.sum()
        return found

    def update_size(self, names):
        _, w1, w, *_, weight = np.hstack([self.sampled[one] for one in names])
        moved = w != w1
        size = np.abs(w - w1)[moved] / (bf16_step(w1[moved]) / 2)
        bucket, weight = np.clip(np.floor(np.log2(size)), -16, 4), weight[moved]
        return {int(b): weight[bucket == b].sum() / weight.sum() for b in np.unique(bucket)}

    def stuck_by_binade(self, names):
        w0, _, w, q0, _, q, *_, weight = np.hstack([self.sampled[one] for one in names])
        binade = np.clip(np.log2(bf16_step(w0)) + 7, -24, 7)
        return {
            int(b): np.average((q == q0)[here], weights=weight[here])
            for b in np.unique(binade)
            if (here := (binade == b) & (w != w0)).any()
        }
