"""A client that lies about the file of its masters is refused, and harms nobody."""

import fcntl
import os
import socket

import pytest

from support import wire
from support.weights import masters, publish
from unstick.v1 import model_pb2


@pytest.mark.parametrize(
    ("kind", "offsets", "message"),
    [
        ("sealed", [1], "does not fit"),
        ("sealed", [2**64 - 8], "does not fit"),
        ("sealed", [0, 0], "2 file offsets for 1 shard"),
        ("unsealed", [0], "not a memfd sealed against shrinking"),
        ("on disk", [0], "not a memfd sealed against shrinking"),
        ("withheld", [0], "was not handed over"),
    ],
)
def test_a_file_that_cannot_be_read_safely(sidecar, tmp_path, kind, offsets, message):
    place = tmp_path / "file" if kind == "on disk" else os.memfd_create("", os.MFD_ALLOW_SEALING)
    with (
        open(place, "w+b") as file,
        wire.publisher(sidecar, transport=model_pb2.TRANSPORT_SHARED) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer,
    ):
        file.truncate(40_000)
        if kind == "sealed":
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        begin = {"layout": wire.layout("float32", 10_000), "file_offsets": offsets}
        ticket = stream.ask(begin=begin | {"timeout_seconds": 9}).ready.plan.file_ticket
        peer.connect(sidecar.address.removeprefix("unix:") + ".fd")
        socket.send_fds(peer, [ticket.encode()], [] if kind == "withheld" else [file.fileno()])
        assert peer.recv(9) == b"ok"
        assert stream.ask(chunk={}).HasField("chunk_taken")
        assert message in stream.ask(finish={}).failure.message
    assert publish(sidecar, {"w": masters(9)}) == 1
