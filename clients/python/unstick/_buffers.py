"""Maps a sidecar's buffers, whose descriptors come over its buffer socket."""

import mmap
import os
import socket
import warnings
from collections.abc import Sequence
from typing import get_args

from unstick._connection import Connection
from unstick._native import Buffer, Imported, host_buffer
from unstick.errors import (
    ExhaustedError,
    RefusedError,
    UnavailableError,
    UnstickError,
    UnstickWarning,
)
from unstick.records import Transport
from unstick.v1 import model_pb2, weights_pb2


def choose_transport(connection: Connection, asked: Transport) -> "model_pb2.Transport.ValueType":
    if asked not in get_args(Transport):
        raise RefusedError(f"transport must be auto, shared or stream, not {asked!r}")
    if asked == "stream":
        return model_pb2.TRANSPORT_STREAM
    try:
        _redeem(connection, connection.sidecar.id)
    except OSError as error:
        problem = f"cannot share memory with the sidecar at {connection.address}"
        if asked == "shared":
            raise RefusedError(f"{problem}: {error}") from None
        message = f"{problem}, so the weights are streamed over gRPC"
        warnings.warn(message, UnstickWarning, stacklevel=5)
        return model_pb2.TRANSPORT_STREAM
    return model_pb2.TRANSPORT_SHARED


def map_buffer(
    connection: Connection, buffer: weights_pb2.SharedBuffer, gpu: int, *, writable: bool
) -> Buffer:
    """The mapping lasts as long as the result, or on a GPU until `let_go`."""
    try:
        descriptors = _redeem(connection, buffer.ticket)
    except OSError as error:
        raise UnavailableError(f"lost the sidecar at {connection.address}: {error}") from None
    if not descriptors:
        raise ExhaustedError("this process has too many open files")
    try:
        if buffer.on_gpu:
            imported = Imported(gpu, descriptors[0], buffer.size, writable=writable)
            return Buffer(imported.address, buffer.size, gpu, imported)
        if (size := os.fstat(descriptors[0]).st_size) < buffer.size:
            raise UnstickError(f"a buffer of {size} bytes was announced as {buffer.size}")
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        return host_buffer(mmap.mmap(descriptors[0], buffer.size, prot=protection))
    except OSError as error:
        raise ExhaustedError(f"cannot map the sidecar's buffer: {error}") from None
    finally:
        os.close(descriptors[0])


def hand_over(connection: Connection, ticket: str, descriptor: int) -> None:
    try:
        _redeem(connection, ticket, [descriptor])
    except OSError as error:
        raise UnavailableError(f"lost the sidecar at {connection.address}: {error}") from None


def let_go(buffer: Buffer | None) -> bool:
    """Unmaps a GPU buffer now, even if a traceback refers to it. Says whether it was one."""
    if buffer is None or not isinstance(buffer.owner, Imported):
        return False
    buffer.owner.close()
    return True


def _redeem(connection: Connection, ticket: str, own: Sequence[int] = ()) -> list[int]:
    if connection.address.startswith("unix:"):
        name = connection.address.removeprefix("unix:") + ".fd"
    else:
        name = "\0" + connection.sidecar.buffer_socket
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(5)
        peer.connect(name)
        socket.send_fds(peer, [ticket.encode()], own)
        answer, descriptors, _, _ = socket.recv_fds(peer, 128, 1)
    if answer != b"ok":
        raise OSError(f"the buffer socket answered {answer!r}")
    return descriptors
