"""One rank of whoever computes with a run's weights."""

import copy
import time
from collections.abc import Iterable
from typing import get_args

import numpy as np

from unstick import _checks, _native, errors
from unstick._buffers import let_go, map_buffer
from unstick._connection import GRACE_SECONDS, Heartbeats, Session
from unstick._endpoint import Endpoint
from unstick._memory import current_gpu, mark_written
from unstick._shards import Shards
from unstick.credentials import Credentials
from unstick.prepared import Describer
from unstick.records import Deltas, Transport, Version, identity_of, version_of
from unstick.shard import Tensors
from unstick.v1 import engines_pb2, model_pb2, weights_pb2
from unstick.v1.weights_pb2 import SubscribeRequest, SubscribeResponse

# A sidecar's own shards, stored slices and staging have three each. Any others have been freed.
_MOST_BUFFERS = 9


class Subscriber(Endpoint[SubscribeResponse]):
    """Loads versions into the caller's tensors, and proves to the sidecar that they arrived.

    It sends a heartbeat every second, until it is closed or its process ends.

    Args:
        address: HOST:PORT or unix:PATH. Default: UNSTICK_ADDRESS, or a default `unstick serve`.
        run: The stream of versions to load from. It need not exist yet.
        name, rank, world_size: How `unstick status` shows this process.
        lease: The seconds that a load may take. Default: the sidecar's `--lease`.
        transport: "auto" shares memory if it can, and otherwise warns and streams.
        deltas: Whether streamed weights come as changes from the last load: "auto" where that
            saves time, "always" or "never".
        timeout: The longest wait for a version, in seconds.
        connect_timeout: The longest wait for the sidecar to answer at all.
        credentials: The token and the authorities for TCP. Default: from the environment.
    """

    _METHOD = "Subscribe"
    _RESPONSE = SubscribeResponse
    _HEARTBEATS = Heartbeats(
        alive=SubscribeRequest(heartbeat=weights_pb2.Heartbeat()),
        goodbye=SubscribeRequest(heartbeat=weights_pb2.Heartbeat(leaving=True)),
    )

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str = "default",
        name: str = "",
        rank: int = 0,
        world_size: int = 1,
        lease: float | None = None,
        transport: Transport = "auto",
        deltas: Deltas = "auto",
        timeout: float = 120.0,
        connect_timeout: float = 3.0,
        credentials: Credentials | None = None,
    ) -> None:
        self._open = weights_pb2.Open(
            run=_checks.text("run", run),
            name=_checks.text("name", name),
            rank=_checks.whole("rank", rank, bits=32),
            world_size=_checks.whole("world_size", world_size, least=1, bits=32),
        )
        self._lease = 0.0 if lease is None else _checks.seconds("lease", lease)
        if deltas not in get_args(Deltas):
            raise errors.RefusedError(f"deltas must be auto, always or never, not {deltas!r}")
        self._deltas = deltas
        self._held: Version | None = None
        self._of_parts: Version | None = None
        self._last_loaded: Version | None = None
        self._keeps_what_it_loads = True
        self._read_back = b""  # The digests of the last load's slices.
        self._declaration: SubscribeRequest | None = None
        self._declared: list[str] = []
        # The version of each tensor's last part, or None if that failed. Since the last claim.
        self._parts: dict[str, Version | None] = {}
        self._describer = Describer(writable=True)
        super().__init__(address, transport, timeout, connect_timeout, credentials)

    @property
    def held(self) -> Version | None:
        """The version of the last load that wrote anything, or the one reported since.

        None if that load failed, or was a part.
        """
        return self._held

    def load_into(
        self,
        tensors: Tensors,
        *,
        version: int | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
    ) -> Version:
        """Fills `tensors` in place, then reads them back and has their digests verified.

        They may be any of the run's tensors, or slices of them. Names, dtypes and shapes are
        checked before anything is written. It loads `version`, or else the current one once
        that is above `newer_than`, and waits up to `timeout` seconds for it. Tensors on a GPU
        are written after the work on PyTorch's current stream, and are complete on return.

        A `Version` may not be this run's, as after the server has lost its state. Then `version`
        is not found, and any version is newer than `newer_than`. A plain `newer_than` with the
        number of the last load stands for that load's version.

        If this raises and `held` is then None, the tensors may hold a mix of versions.
        """
        load = weights_pb2.Load(
            version=0 if version is None else _checks.whole("version", version, least=1),
            newer_than=_checks.whole("newer_than", newer_than or 0),
            skip_unchanged=self._keeps_what_it_loads,
        )
        if not isinstance(newer_than, Version) and load.newer_than == self._last_loaded:
            newer_than = self._last_loaded
        load.identity.CopyFrom(identity_of(newer_than if version is None else version))
        return self._fill(tensors, load, timeout)

    def declare(self, tensors: Tensors) -> None:
        """Names all the slices that this rank will load in parts, and reads none of them.

        Its sidecar then gets them at each commit, before they are asked for. PyTorch's meta
        tensors will do. An empty mapping takes it back.
        """
        shards = Shards(tensors, writable=False, may_be_meta=True)
        request = SubscribeRequest(declare=shards.layout())
        self._declaration, self._declared = None, []
        self._tell(request, _native.uuid_of(shards.gpu if shards.gpus else current_gpu()))
        self._declaration, self._declared = request, [name for name, _ in shards.memories]

    def load_part(
        self, tensors: Tensors, *, version: int, timeout: float | None = None, kept: bool = False
    ) -> Version:
        """Like `load_into`, for tensors that are only staged on their way into an engine.

        The status then shows no version for this rank, until `report` claims one. The version
        stays leased until then, and each part renews the lease. With `kept`, the tensors still
        hold the last part, so only what has changed is sent.
        """
        load = weights_pb2.Load(version=_checks.whole("version", version, least=1), part=True)
        load.skip_unchanged = kept
        load.identity.CopyFrom(identity_of(version))
        return self._fill(tensors, load, timeout)

    def report(
        self,
        request: str = "",
        *,
        version: int | None = None,
        read_back: int = 0,
        received: Iterable[str] = (),
        unmatched: Iterable[str] = (),
        unfilled: Iterable[str] = (),
        error: str = "",
        wrong_weights: bool = False,
        base: Iterable[engines_pb2.BaseSlice] = (),
    ) -> None:
        """Says what this rank holds after `load_part`: `version`, or nothing whole.

        `read_back` counts the tensors that it found again in what it computes with, and
        `received` names the rest. It is refused if one of those, or a declared tensor, was not
        loaded from `version`. The other arguments answer a coordinator's order. `wrong_weights`
        says that the `error` is other bits than the version's, and raises that alarm.
        """
        report = engines_pb2.LoadReport(
            request=_checks.text("request", request),
            read_back=_checks.whole("read_back", read_back),
            received=received,
            unmatched=unmatched,
            unfilled=unfilled,
            base=base,
            error=error.encode(errors="backslashreplace").decode(),
            wrong_weights=bool(wrong_weights),
        )
        if version is not None:
            if self._of_parts is None or version != self._of_parts:
                raise errors.RefusedError(
                    f"version {version} is reported, but was not the last one loaded"
                )
            self._check_parts(self._of_parts, report.received)
            report.version, report.step = self._of_parts.number, self._of_parts.step
            report.identity.CopyFrom(identity_of(self._of_parts))
        self._tell(SubscribeRequest(report=report), self._gpu)
        self._held = None if version is None else self._of_parts
        if version is not None:
            self._parts.clear()

    def _check_parts(self, version: Version, received: Iterable[str]) -> None:
        if not self._parts:  # It has been claimed before.
            return
        for name in (*self._declared, *(name for name in received if name in self._parts)):
            loaded = self._parts.get(name)
            if loaded is None or identity_of(loaded) != identity_of(version):
                raise errors.RefusedError(
                    f"version {version} is reported, but tensor {name!r} was not loaded from it: "
                    "load all parts from one version"
                )

    def _tell(self, request: SubscribeRequest, gpu: str) -> None:
        response = self._exchange(lambda session: self._ask(session, request), gpu)
        if response.HasField("failure"):
            raise errors.from_code(response.failure.code, response.failure.message)

    def _ask(
        self,
        session: Session[SubscribeResponse],
        request: SubscribeRequest,
        due: str = "acknowledged",
    ) -> SubscribeResponse:
        session.send(request)
        return session.receive_due(self._patience, due, "failure")

    def _fill(self, tensors: Tensors, load: weights_pb2.Load, timeout: float | None) -> Version:
        load.timeout_seconds = _checks.seconds(
            "timeout", self._timeout if timeout is None else timeout
        )
        load.lease_seconds = self._lease
        shards = self._describer.describe(tensors)
        _native.await_streams(shards, self._patience)
        load.gpu = _native.uuid_of(shards.gpu)
        outcome = self._exchange(lambda session: self._load(session, load, shards), load.gpu)
        if isinstance(outcome, Version):
            return outcome
        raise errors.from_code(outcome.code, outcome.message)

    def _greet(self, session: Session[SubscribeResponse]) -> None:
        self._open.transport = self._transport
        response = self._ask(session, SubscribeRequest(open=self._open), "opened")
        if response.HasField("failure"):
            raise errors.from_code(response.failure.code, response.failure.message)
        if self._declaration is not None:
            self._ask(session, self._declaration)  # If the run has changed, the loads say so.

    def _forget(self) -> None:
        self._signature: object = None
        self._buffers: dict[int, _native.Buffer] = {}
        self._pieces: _native.Numbers = np.empty((0, 7), np.uint64)

    def _load(
        self, session: Session[SubscribeResponse], load: weights_pb2.Load, shards: Shards
    ) -> Version | weights_pb2.Failure:
        try:
            outcome = self._attempt(session, load, shards)
            if isinstance(outcome, Version) or not errors.is_unavailable(outcome.code):
                return outcome
            # A holder was lost, but another may have the same shards.
            at_once = copy.copy(load)
            at_once.timeout_seconds = 0
            return self._attempt(session, at_once, shards)
        finally:
            self._buffers = {id_: one for id_, one in self._buffers.items() if not let_go(one)}

    def _attempt(
        self, session: Session[SubscribeResponse], load: weights_pb2.Load, shards: Shards
    ) -> Version | weights_pb2.Failure:
        request = SubscribeRequest(load=load)
        if shards.signature != self._signature:
            request.load.layout.CopyFrom(shards.layout())
            self._warn_of_detour(session, shards)
        elif load.skip_unchanged and self.transport == "stream" and self._deltas != "never":
            base = request.load.base
            base.format, base.digests = _native.DELTA_FORMAT, _native.digests(shards)
            base.always = self._deltas == "always"
        self._signature = shards.signature
        session.send(request)
        response = session.receive_due(load.timeout_seconds + GRACE_SECONDS, "offer", "failure")
        if response.HasField("offer"):
            offer = response.offer
            if load.version not in (0, offer.version.number):
                raise errors.UnstickError(
                    f"the sidecar offered version {offer.version.number} instead of {load.version}"
                )
            if offer.reset:
                self._buffers.clear()
            self._held = self._of_parts = None
            names = [name for name, _ in shards.memories] if load.part else []
            self._parts.update(dict.fromkeys(names))
            mark_written(shards.torch_tensors)
            response = self._take_batches(session, shards, self._patience + offer.stall_seconds)
            if response.HasField("acknowledged"):
                version = self._last_loaded = version_of(offer.version)
                self._held, self._of_parts = (None, version) if load.part else (version, None)
                self._parts.update(dict.fromkeys(names, version))
                return version
        self._signature = None
        return response.failure

    def _take_batches(
        self, session: Session[SubscribeResponse], shards: Shards, patience: float
    ) -> SubscribeResponse:
        due = ["batch", "failure"]
        while (response := session.receive_due(patience, *due)).HasField("batch"):
            batch = response.batch
            # Digests that differ may be answered with those slices again.
            due = ["acknowledged", "batch", "failure"] if batch.last else ["batch", "failure"]
            if not batch.same_pieces:
                self._pieces = _table_of(batch)
            digests = None
            if batch.HasField("delta"):
                _native.patch(shards, self._pieces, batch.delta)
            elif batch.last and not shards.gpus:
                source = self._source_of(session, batch, shards.gpu)
                digests = _native.scatter_and_digest(shards, self._pieces, source)
            else:
                _native.scatter(shards, self._pieces, self._source_of(session, batch, shards.gpu))
            if batch.lent:
                session.send(SubscribeRequest(batch_taken=weights_pb2.BatchTaken()))
            if batch.last:
                start = time.perf_counter()
                acknowledge = weights_pb2.Acknowledge(
                    verification=model_pb2.VERIFICATION_READ_BACK,
                    digests=digests or _native.digests(shards),
                    verify_seconds=time.perf_counter() - start,
                )
                self._read_back = acknowledge.digests
                session.send(SubscribeRequest(acknowledge=acknowledge))
        return response

    def _source_of(
        self, session: Session[SubscribeResponse], batch: weights_pb2.Batch, gpu: int
    ) -> _native.Buffer:
        if not batch.HasField("buffer"):
            return _native.host_buffer(batch.data)
        buffer = batch.buffer
        if buffer.id not in self._buffers:
            if len(self._buffers) == _MOST_BUFFERS:
                self._buffers.clear()
            self._buffers[buffer.id] = map_buffer(session.connection, buffer, gpu, writable=False)
        return self._buffers[buffer.id]


def _table_of(batch: weights_pb2.Batch) -> _native.Numbers:
    rows = [
        (
            p.slice,
            p.length,
            p.rows,
            p.buffer_offset,
            p.buffer_stride,
            p.slice_offset,
            p.slice_stride,
        )
        for p in batch.pieces
    ]
    return np.array(rows, np.uint64)
