"""The C++ Publisher and Subscriber behind the signatures of Python's, each in a process.

It only translates arguments and results. Every check and decision is the C++ library's.
"""

import json
import os
import subprocess
import warnings
from typing import get_args

import numpy as np

import unstick
from support.sidecar import EXECUTABLE
from unstick.errors import from_code
from unstick.records import format_number, identity_of, mode_number, version_of
from unstick.v1 import engines_pb2, model_pb2

_PROGRAM = EXECUTABLE.parents[1] / "tests/conformance/remote_client"


def _owner(array):
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _lay_out(tensors):
    """Describes them, and gives each array that owns their memory a place in one file."""
    described, places, end = [], {}, 0
    for name, value in tensors.items():
        for one in value if isinstance(value, list) else [value]:
            data = one.data if isinstance(one, unstick.Shard) else one
            owner = _owner(data)
            if id(owner) not in places:
                places[id(owner)] = end, owner.reshape(-1).view(np.uint8)
                end += -(-owner.nbytes // 64) * 64
            tensor = {
                "name": name,
                "dtype": model_pb2.Dtype.Value(f"DTYPE_{data.dtype.name.upper()}"),
                "shape": one.shape,
                "strides": () if data.flags.c_contiguous else data.strides,
                "address": places[id(owner)][0] + data.ctypes.data - owner.ctypes.data,
            }
            if one is not data and one.offset is not None:
                tensor |= {"offset": one.offset, "extent": data.shape}
            elif one is not data:
                tensor |= {"start": one.start, "count": data.size}
            described.append(tensor)
    return described, places.values(), max(end, 1)


class _Endpoint:
    def __init__(self, address, transport="auto", **options):
        self._memory = os.memfd_create("tensors")
        self._process = subprocess.Popen(
            [_PROGRAM, str(self._memory)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[self._memory],
        )
        word = transport.replace("auto", "unspecified").upper()
        number = model_pb2.Transport.Value(f"TRANSPORT_{word}")
        try:
            self._call(type(self).__name__, address=address, transport=number, **options)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self._process.communicate(timeout=30)
        finally:
            self._process.kill()
            os.close(self._memory)
        assert self._process.returncode == 0, "the C++ client crashed"

    def _call(self, call, tensors=None, **arguments):
        described, places, size = _lay_out(tensors or {})
        os.ftruncate(self._memory, size)
        for place, memory in places:
            os.pwrite(self._memory, memory, place)
        arguments |= {"call": call, "tensors": described, "memory_size": size}
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        for place, memory in places:
            os.preadv(self._memory, [memory], place)
        self.held = answer["held"] or None
        for warning in answer["warnings"]:
            warnings.warn(warning, unstick.UnstickWarning, stacklevel=3)
        if answer["code"]:
            raise from_code(answer["code"], answer["message"])
        if "version" in answer:
            return version_of(model_pb2.Version.FromString(bytes(answer["version"])))
        return None


class Publisher(_Endpoint):
    def __init__(self, address, **options):
        for name, number_of in [("mode", mode_number), ("format", format_number)]:
            if name in options:
                options[name] = number_of(options[name])
        super().__init__(address, **options)

    def publish(self, tensors, step):
        return self._call("Publish", tensors, step=step)


class Subscriber(_Endpoint):
    def __init__(self, address, deltas="auto", **options):
        super().__init__(address, deltas=get_args(unstick.Deltas).index(deltas), **options)

    def load_into(self, tensors, **options):
        named = options.get("version", options.get("newer_than"))
        if isinstance(named, unstick.Version):
            options["identity"] = list(identity_of(named).SerializeToString())
        return self._call("LoadInto", tensors, **options)

    def load_part(self, tensors, **options):
        return self.load_into(tensors, part=True, **options)

    def declare(self, tensors):
        self._call("Declare", tensors)

    def report(self, **fields):
        self._call("Report", report=list(engines_pb2.LoadReport(**fields).SerializeToString()))
