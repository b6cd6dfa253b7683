"""A gRPC channel to a sidecar, and its streams, with a deadline on every wait."""

import contextlib
import multiprocessing.util
import queue
import re
import socket
import sys
import threading
import time
import urllib.parse
import weakref
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar, cast

import grpc
from google.protobuf.message import Message

from unstick import _address, _forking, errors
from unstick.credentials import Credentials, Passport
from unstick.v1 import control_pb2

Response = TypeVar("Response", bound=Message)

# How much longer than a deadline a client waits for the sidecar to report it.
GRACE_SECONDS = 3.0

_HEARTBEAT_SECONDS = 1.0

# These start a sidecar's own message under a code that gRPC also uses.
_OWN_MARKS = ("the sidecar is up, but ", "waited ")

_TURNED_AWAY = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.RESOURCE_EXHAUSTED)

_OPTIONS = (
    ("grpc.max_receive_message_length", 512 << 20),
    # Weights must not go to whatever http_proxy names.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _open_channel(address: str, passport: Passport) -> grpc.Channel:
    if address.startswith("unix:"):
        target = urllib.parse.quote(_address.dialable(address), safe="/:", errors="surrogateescape")
        return grpc.insecure_channel(target, (*_OPTIONS, ("grpc.default_authority", "localhost")))
    if passport.authorities is None:
        return grpc.insecure_channel(f"dns:///{address}", _OPTIONS)
    tls = grpc.ssl_channel_credentials(passport.authorities)
    return grpc.secure_channel(f"dns:///{address}", tls, _OPTIONS)


def _advice(address: str, passport: Passport, said: str) -> str:
    """`said` is gRPC's reason for having no connection."""
    if passport.authorities is not None and re.search("andshake|certificate|Hostname", said):
        return (
            "the TLS handshake failed: check that it uses TLS, and that its certificate is in "
            f"date, names {address.rpartition(':')[0]} and is signed by an authority of "
            "UNSTICK_TLS_CA"
        )
    on_socket = address.startswith("unix:")
    hung_up = re.search("failed to connect.*(closed|reset|Broken pipe)", said)
    if hung_up and (on_socket or passport.authorities is None):
        tls = "" if on_socket else "if it uses TLS, set UNSTICK_TLS_CA, or else "
        return f"it hung up at once: {tls}see in its log whether it has too many connections"
    return "start one with `unstick serve`, or check the address"


class Connection:
    def __init__(
        self, address: str, connect_timeout: float, credentials: Credentials | None = None
    ) -> None:
        _forking.check_can_connect()
        _forking.keep_grpc_running()
        self._owner = _forking.OwningProcess()
        self.address = address
        self._connect_timeout, self._credentials = connect_timeout, credentials
        self.passport = Passport(address, credentials)
        self._channel: grpc.Channel | None = _open_channel(address, self.passport)
        try:
            with _forking.calling():
                self.sidecar = self._greet()
        except BaseException:
            self.close()
            raise

    def another(self, address: str | None = None) -> "Connection":
        """With the same settings, and by default to the same address."""
        return Connection(address or self.address, self._connect_timeout, self._credentials)

    def _greet(self) -> control_pb2.Sidecar:
        path = "/unstick.v1.ControlService/GetSidecar"
        stub = self.channel.unary_unary(path, _serialize, control_pb2.GetSidecarResponse.FromString)
        # A sidecar may be starting just now. But only a call that does not wait is told why there
        # is no connection.
        tries = [(True, self._connect_timeout), (False, 0.1)]
        said = ""
        for patient, timeout in tries:
            try:
                request, metadata = control_pb2.GetSidecarRequest(), self.passport.metadata()
                return stub(request, timeout, metadata, wait_for_ready=patient).sidecar
            except grpc.RpcError as error:
                said = error.details() or ""
                if error.code() in _TURNED_AWAY:
                    code = error.code().value[0]
                    raise errors.from_code(code, f"the sidecar at {self.address}: {said}") from None
        raise errors.UnavailableError(
            f"no sidecar answered at {self.address} within {self._connect_timeout:g} s: "
            + _advice(self.address, self.passport, said)
        )

    @property
    def channel(self) -> grpc.Channel:
        self._owner.check("connection")
        if self._channel is None:
            raise errors.UnstickError(f"the connection to {self.address} is closed")
        return self._channel

    def close(self) -> None:
        if self._owner.is_another:
            return
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def call(
        self,
        method: str,
        request: Message,
        response: type[Response],
        timeout: float,
        *,
        service: str = "ControlService",
    ) -> Response:
        path = f"/unstick.v1.{service}/{method}"
        try:
            stub = self.channel.unary_unary(path, _serialize, response.FromString)
            with _forking.calling():
                return stub(request, timeout, self.passport.metadata())
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def better_address(self, gpu: str) -> str | None:
        """The sidecar of the GPU with this UUID or, from a coordinator alone, one on this host."""
        alone = not self.sidecar.id
        if not alone and gpu in ("", self.sidecar.gpu):
            return None
        request = control_pb2.FindSidecarRequest(gpu=gpu, host=socket.gethostname())
        found = self.call("FindSidecar", request, control_pb2.FindSidecarResponse, GRACE_SECONDS)
        if alone and not found.address:
            raise errors.UnavailableError(
                f"{self.address} is a coordinator alone, and no sidecar of this host has joined "
                "it: start one with `unstick serve --join`"
            )
        return found.address if alone or found.gpu == gpu else None

    def watch(
        self, request: control_pb2.WatchVersionsRequest, timeout: float | None
    ) -> Iterator[control_pb2.WatchVersionsResponse]:
        path = "/unstick.v1.ControlService/WatchVersions"
        parse = control_pb2.WatchVersionsResponse.FromString
        stub = self.channel.unary_stream(path, _serialize, parse)
        call = stub(request, timeout, self.passport.metadata())
        try:
            with _forking.calling():
                yield from call
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise self.translate(error) from None
            raise errors.DeadlineError(
                f"waited {timeout:g} s for the publishers of run {request.run!r}"
            ) from None
        finally:
            if not self._owner.is_another:
                call.cancel()

    def translate(self, error: grpc.RpcError | None) -> errors.UnstickError:
        """None stands for a stream that ended while we were waiting for an answer."""
        if error is not None and (error.details() or "").startswith(_OWN_MARKS):
            return errors.from_code(error.code().value[0], str(error.details()))
        if error is None or error.code() in (
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
        ):
            return errors.UnavailableError(f"lost the sidecar at {self.address}")
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineError(f"the sidecar at {self.address} did not answer in time")
        return errors.from_code(error.code().value[0], error.details() or error.code().name)


def connect_near(
    address: str, gpu: str, connect_timeout: float, credentials: Credentials | None = None
) -> Connection:
    """Connects, and goes on to a better sidecar if there is one."""
    first = Connection(address, connect_timeout, credentials)
    try:
        better = first.better_address(gpu)
    except BaseException:
        first.close()
        raise
    if better is None:
        return first
    first.close()
    return first.another(better)


class Heartbeats(NamedTuple):
    """What a session sends of its own accord."""

    alive: Message
    goodbye: Message


class Session(Generic[Response]):
    """One stream of WeightService, on a connection of its own. An error ends it."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        response: type[Response],
        heartbeats: Heartbeats | None,
    ) -> None:
        self.connection = connection
        self._heartbeats = heartbeats
        self._requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[Response | grpc.RpcError | None] = queue.SimpleQueue()
        path = f"/unstick.v1.WeightService/{method}"
        stub = connection.channel.stream_stream(path, _serialize, response.FromString)
        if heartbeats is None:
            requests = cast(Iterator[Message], iter(self._requests.get, None))
        else:
            requests = _with_heartbeats(self._requests, heartbeats)
        call = stub(requests, metadata=connection.passport.metadata())
        # gRPC cannot put a deadline on one read, but a queue can.
        self._room = threading.Semaphore(4)
        self._reader = threading.Thread(
            target=_read, args=(call, self._responses, self._room), name="unstick", daemon=True
        )
        self._reader.start()
        weakref.finalize(self, _hang_up, self._requests, self._room).atexit = heartbeats is None
        self._exiting = threading.Event()
        # Unlike atexit, this also runs when a child of multiprocessing ends, and never in a fork.
        self._at_exit = None
        if heartbeats is not None:
            parts = (self._requests, self._room, self._reader, self._exiting)
            self._at_exit = multiprocessing.util.Finalize(None, _leave, parts, exitpriority=0)

    def send(self, request: Message) -> None:
        self._requests.put(request)

    def receive(self, timeout: float) -> Response:
        try:
            item = self._responses.get(timeout=timeout)
        except queue.Empty:
            raise errors.DeadlineError(
                f"waited {timeout:g} s for the sidecar at {self.connection.address}"
            ) from None
        if item is None or isinstance(item, grpc.RpcError):
            if self._exiting.is_set() and threading.current_thread().daemon:
                time.sleep(GRACE_SECONDS)  # Or it would connect anew, just before the end.
            raise self.connection.translate(item)
        self._room.release()
        return item

    def receive_due(self, timeout: float, *due: str) -> Response:
        """Raises unless it is of one of these kinds, so no stray message passes for a success."""
        response = self.receive(timeout)
        if (kind := response.WhichOneof("kind")) not in due:
            raise errors.UnstickError(
                f"the sidecar answered out of order: {kind or 'an unknown message'} "
                f"instead of {due[0]}"
            )
        return response

    def close(self, *, wait: bool, goodbye: bool = True) -> None:
        """With `wait`, whatever this process does next finds the rank gone."""
        if self._heartbeats is not None and not goodbye:
            self.connection.close()
        _hang_up(self._requests, self._room)
        if self._at_exit is not None:
            self._at_exit.cancel()
        if wait or self._heartbeats is not None:  # A goodbye must arrive before the channel closes.
            self._reader.join(1)
        self.connection.close()


def _with_heartbeats(
    requests: "queue.SimpleQueue[Message | None]", heartbeats: Heartbeats
) -> Iterator[Message]:
    """gRPC draws on this from a thread of its own, for as long as the stream lasts."""
    request = requests.get()
    if request is None:
        return
    yield request
    while True:
        yield heartbeats.alive
        due = time.monotonic() + _HEARTBEAT_SECONDS
        with contextlib.suppress(queue.Empty):
            while (left := due - time.monotonic()) > 0:
                if (request := requests.get(timeout=left)) is None:
                    yield heartbeats.goodbye
                    return
                yield request


def _read(
    call: Iterator[Any], responses: "queue.SimpleQueue[Any]", room: threading.Semaphore
) -> None:
    try:
        with _forking.calling():
            for response in call:
                responses.put(response)
                # A slow consumer must not end up with a whole model in the queue.
                room.acquire()
        responses.put(None)
    except grpc.RpcError as error:
        responses.put(error)


def _hang_up(requests: "queue.SimpleQueue[Message | None]", room: threading.Semaphore) -> None:
    requests.put(None)
    room.release(64)


def _leave(
    requests: "queue.SimpleQueue[Message | None]",
    room: threading.Semaphore,
    reader: threading.Thread,
    exiting: threading.Event,
) -> None:
    """A process that ends by itself says goodbye, also if it has not closed."""
    if hasattr(sys, "last_value"):  # It is ending on an uncaught exception.
        return
    exiting.set()
    _hang_up(requests, room)
    reader.join(1)
