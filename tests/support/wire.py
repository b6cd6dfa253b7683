"""Speaks the protocol by hand, to stop or misbehave at a chosen point."""

import queue

import grpc

from unstick.v1 import model_pb2, weights_pb2


class Stream:
    def __init__(self, sidecar, method):
        self._request = getattr(weights_pb2, f"{method}Request")
        response = getattr(weights_pb2, f"{method}Response")
        self._channel = grpc.insecure_channel(sidecar.address, [("grpc.enable_http_proxy", 0)])
        self._queue = queue.SimpleQueue()
        stub = self._channel.stream_stream(
            f"/unstick.v1.WeightService/{method}",
            self._request.SerializeToString,
            response.FromString,
        )
        self._call = stub(iter(self._queue.get, None), timeout=60)

    def send(self, **kind):
        self._queue.put(self._request(**kind))

    def receive(self):
        return next(self._call)

    def ask(self, **kind):
        self.send(**kind)
        return self.receive()

    def close(self):
        self._queue.put(None)
        self._channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def layout(dtype, count, **shard):
    """One vector, named w."""
    number = model_pb2.Dtype.Value(f"DTYPE_{dtype.upper()}")
    return {"shards": [{"name": "w", "dtype": number, "shape": [count], **shard}]}


def publisher(sidecar, **join):
    stream = Stream(sidecar, "Publish")
    join = {"world_size": 1, "transport": model_pb2.TRANSPORT_STREAM, **join}
    assert stream.ask(join=join).HasField("joined")
    return stream


def subscriber(sidecar, **opening):
    stream = Stream(sidecar, "Subscribe")
    opening = {"name": "raw", "world_size": 1, "transport": model_pb2.TRANSPORT_SHARED, **opening}
    assert stream.ask(open=opening).HasField("opened")
    return stream


def start_load(stream, count, **load):
    """Leases the current version of w, and stops short of acknowledging it."""
    offer = stream.ask(load={"layout": layout("bfloat16", count), **load}).offer
    batch = stream.receive().batch
    assert batch.last
    return offer, batch


def acknowledge(stream, digest, verification=model_pb2.VERIFICATION_READ_BACK):
    digests = b"" if digest is None else digest.to_bytes(16, "little")
    return stream.ask(acknowledge={"verification": verification, "digests": digests})
