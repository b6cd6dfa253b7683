"""Memory that a sidecar can map, until it is made private again at the same address."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from fcntl import F_ADD_SEALS, F_SEAL_GROW, F_SEAL_SHRINK, fcntl

import numpy as np

from unstick._native import host_buffer
from unstick.errors import ExhaustedError

_ALIGNMENT = 64
_MAP_FIXED, _MREMAP_MAYMOVE_AND_FIXED = 0x10, 3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mremap.argtypes = ctypes.c_ssize_t, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_ssize_t

shared_files: "weakref.WeakSet[MemoryFile]" = weakref.WeakSet()


class MemoryFile(mmap.mmap):
    """It lives for as long as any tensor in it."""

    descriptor: int
    address: int
    close_descriptor: "weakref.finalize[[int], MemoryFile]"

    def make_private(self, *, may_be_written: bool) -> None:
        """The file keeps what it has. If no thread writes meanwhile, its pages are let go of."""
        shared_files.discard(self)
        if may_be_written:
            _map(self.address, len(self), mmap.MAP_PRIVATE | _MAP_FIXED, self.descriptor)
            return
        copy = _map(0, len(self), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        ctypes.memmove(copy, self.address, len(self))
        _checked(_libc.mremap(copy, len(self), len(self), _MREMAP_MAYMOVE_AND_FIXED, self.address))


def file_for(sizes: Sequence[int]) -> tuple[MemoryFile, list[int]]:
    """A new file with room for parts of these sizes, and their offsets."""
    padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
    *offsets, end = np.cumsum([0, *padded]).tolist()
    size = end + _ALIGNMENT
    try:
        # Given the descriptor, Python would keep a copy of it, and so the file, to the end.
        file = MemoryFile(-1, size, mmap.MAP_PRIVATE)
        file.address = host_buffer(file).address
        file.descriptor = os.memfd_create("unstick-masters", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        file.close_descriptor = weakref.finalize(file, os.close, file.descriptor)
        os.posix_fallocate(file.descriptor, 0, size)  # A shortage is then an error, not a SIGBUS.
        fcntl(file.descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)
        _map(file.address, size, mmap.MAP_SHARED | _MAP_FIXED, file.descriptor)
    except OSError as error:
        raise ExhaustedError(f"cannot allocate {size} bytes of shared memory: {error}") from None
    shared_files.add(file)
    return file, offsets


def _map(address: int, size: int, flags: int, descriptor: int) -> int:
    return _checked(
        _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    )


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
