"""The double of CUDA and NCCL, and arrays in its memory."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import pytest

import unstick
from support.sidecar import eventually

LIBRARY = Path(__file__).parents[2] / "build/tests/gpu_double/libgpu_double.so"
MEBIBYTES = 16384  # Of each of its GPUs.


def uuid(gpu):
    return "GPU-" + "-".join(f"d{gpu}" * count for count in (4, 2, 2, 2, 6))


class Double:
    def __init__(self, monkeypatch, folder):
        if not LIBRARY.exists():
            pytest.skip("the GPU double is built only with the CUDA toolkit and nccl.h")
        self.folder = folder
        (folder / "usage").mkdir(parents=True)
        self._other = (folder / "usage/other").open("wb", buffering=0)
        fcntl.flock(self._other, fcntl.LOCK_EX)
        monkeypatch.setenv("UNSTICK_CUDA_DRIVER", str(LIBRARY))
        monkeypatch.setenv("UNSTICK_NCCL", str(LIBRARY))
        monkeypatch.setenv("GPU_DOUBLE_FAULTS", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def script(self, call, fault):
        """The next such call of any process fails with this number, "hang"s or is "corrupt"."""
        (self.folder / "new").write_text(str(fault))
        (self.folder / "new").rename(self.folder / call)

    def fired(self, call):
        return not (self.folder / call).exists()

    def clear(self, call):
        (self.folder / call).unlink()

    def record(self):
        (self.folder / "calls").write_text("")

    def callers(self, call):
        """The process of each such call since `record`."""
        lines = (self.folder / "calls").read_text().splitlines()
        return [int(pid) for pid, name in map(str.split, lines) if name == call]

    def used(self, gpu):
        """The MiB that living processes have of a GPU, by the double's made-up sizes."""
        shares = []
        for path in (self.folder / "usage").iterdir():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    shares.append(int.from_bytes(file.read()[8 * gpu :][:8], "little"))
        return sum(shares) >> 20

    def fill(self, gpu, *, leaving):
        """Plays another process, which takes all but that many MiB."""
        self._other.truncate(0)
        self._other.seek(8 * gpu)
        self._other.write(((MEBIBYTES - self.used(gpu) - leaving) << 20).to_bytes(8, "little"))

    def close(self):
        self._other.close()


def linked(*sidecars):
    """Waits for the links that GPU sidecars form when they have joined."""

    def all_are():
        members = [one for one in sidecars[0].json("status")["members"] if not one["lost"]]
        return len(members) == len(sidecars) and all(one["network"] for one in members)

    eventually(all_are)
    return sidecars


def installed_nccl(site, double=LIBRARY):
    """Puts the double where pip puts NCCL."""
    library = site / "nvidia/nccl/lib/libnccl.so.2"
    library.parent.mkdir(parents=True)
    library.symlink_to(double)
    return library


def allocations(pid):
    """The sizes of the shareable GPU memory that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:gpu-double" in line]
    return sorted(int(end, 16) - int(start, 16) for start, end in spans)


@functools.cache
def _driver():
    driver = ctypes.CDLL(os.environ["UNSTICK_CUDA_DRIVER"])
    assert driver.cuInit(0) == 0
    return driver


def _call(gpu, name, *arguments):
    driver, context = _driver(), ctypes.c_void_p()
    with contextlib.ExitStack() as stack:
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu) == 0
        driver.cuCtxPushCurrent_v2(context)
        stack.callback(driver.cuCtxPopCurrent_v2, None)
        words = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
        assert getattr(driver, name)(*words) == 0


def _free(gpu, address):
    _call(gpu, "cuStreamSynchronize", 0)
    _call(gpu, "cuMemFree_v2", address)


def new_stream(gpu):
    stream = ctypes.c_void_p()
    _call(gpu, "cuStreamCreate", ctypes.byref(stream), 1)
    return stream.value


class DeviceArray:
    """A copy of a NumPy array on a GPU. Writes wait on its stream, like a training step's."""

    def __init__(self, array, gpu=0, stream=0, view=lambda whole: whole):
        """`view` picks the part of it that others see."""
        self._host, self._view, self.gpu, self.stream = (
            np.array(array, order="C"),
            view,
            gpu,
            stream,
        )
        address = ctypes.c_uint64()
        _call(gpu, "cuMemAlloc_v2", ctypes.byref(address), max(array.nbytes, 1))
        self._address = address.value
        weakref.finalize(self, _free, gpu, self._address).atexit = False
        self.write(array)

    @property
    def __cuda_array_interface__(self):
        part = self._view(self._host)
        return {
            "version": 3,
            "shape": part.shape,
            "strides": part.strides,
            "typestr": part.dtype.str,
            "data": (self._address + part.ctypes.data - self._host.ctypes.data, False),
            "stream": self.stream or None,
        }

    def write(self, array):
        self._host[...] = array
        words = self._address, self._host.ctypes.data, self._host.nbytes, self.stream
        _call(self.gpu, "cuMemcpyHtoDAsync_v2", *words)

    def copy_to(self, host):
        """To pinned memory, the copy only waits on the stream."""
        words = host.ctypes.data, self._address, host.nbytes, self.stream
        _call(self.gpu, "cuMemcpyDtoHAsync_v2", *words)

    def synchronize(self):
        _call(self.gpu, "cuStreamSynchronize", self.stream)

    def read(self):
        """All of it, after the work on its stream."""
        self.copy_to(self._host)
        return self._host.copy()


def pinned(array, gpu=0):
    """A copy in host memory that the GPU can write to while the host goes on."""
    copy = np.frombuffer(mmap.mmap(-1, array.nbytes), array.dtype)
    copy[...] = array
    _call(gpu, "cuMemHostRegister_v2", copy.ctypes.data, copy.nbytes, 2)
    weakref.finalize(copy, _call, gpu, "cuMemHostUnregister", copy.ctypes.data).atexit = False
    return copy


def place(array, gpu):
    """On that GPU, or for None as it is."""
    return array if gpu is None else DeviceArray(array, gpu)


def read(array):
    return array.read() if isinstance(array, DeviceArray) else array


class Offloader:
    """Publishes from pinned host memory."""

    def publish(self, address, masters):
        with unstick.Publisher(address) as publisher:
            publisher.publish({"w": pinned(masters)}, 1)

    def close(self):
        pass
