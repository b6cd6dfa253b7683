"""One rank of a trainer."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unstick import _checks, _fp8, _native, errors
from unstick._buffers import hand_over, let_go, map_buffer
from unstick._connection import Session
from unstick._endpoint import Endpoint
from unstick._memory_file import MemoryFile, shared_files
from unstick._model_files import Files, model_files_of
from unstick._shards import Shards
from unstick._writes import WriteWatch
from unstick.credentials import Credentials
from unstick.layout import SavedTensor, layout_message
from unstick.prepared import Describer
from unstick.records import Format, Mode, Transport, Version, format_number, mode_number, version_of
from unstick.shard import Tensors
from unstick.shared_masters import locate
from unstick.v1 import model_pb2, weights_pb2
from unstick.v1.weights_pb2 import PublishRequest, PublishResponse


@dataclass
class _Registration:
    """The sidecar's plan for one layout."""

    signature: object
    plan: weights_pb2.StreamPlan
    entries: _native.Numbers
    ring: _native.Buffer | None
    file: "weakref.ref[MemoryFile] | None" = None
    """Set if the sidecar reads the shards there, at these `places`."""
    places: bytes = b""
    declined: bool = False
    """They were in such a file, but are copied."""

    def fits(self, shards: Shards) -> bool:
        if self.signature != shards.signature:
            return False
        if self.file is None:
            return self.declined or locate(shards)[0] is None
        # Another file may lie where a freed one did.
        return self.file() in shared_files and self.places == _places(shards)


class Publisher(Endpoint[PublishResponse]):
    """Sends master weights to a sidecar, which rounds them and commits them as a version.

    Args:
        address: HOST:PORT or unix:PATH. Default: UNSTICK_ADDRESS, or a default `unstick serve`.
        run: The stream of versions to publish to.
        seed, mode, redraw_every, keep: How to round. `keep` has glob patterns of float32
            tensors that travel unrounded. Those left out are inherited from the run, or are 0,
            "stochastic", 1 and none. Mode "fp16" serves float16, and the others bfloat16.
        rank, world_size: This process among those that publish together.
        ties: Groups of names that are one tensor. Names that share memory need no entry.
        files: The config and tokenizer, for `unstick pull`: a folder, a hub id, a tokenizer or
            processor, or names and contents.
        afresh: Replace the run's seed, mode and manifest, instead of having to match them.
        launch: A name that all ranks of this launch share, and no other launch. Default:
            UNSTICK_LAUNCH, or torchrun's --rdzv-id.
        transport: "auto" shares memory if it can, and otherwise warns and streams.
        timeout: The longest wait for the other ranks, in seconds.
        connect_timeout: The longest wait for the sidecar to answer at all.
        credentials: The token and the authorities for TCP. Default: from the environment.
        expect: The tensors that will be published, which are not read. If they will not fit the
            sidecar's GPU, this raises at once, with the setting that makes them fit.
        layout: Those tensors of the model's checkpoint that differ from the published ones. Files
            and engines get these. Default: the run's.
        format: With "fp8", the linear layers' weights are served in float8_e4m3fn, and the
            sidecars add their scales. Default: the run's, or "bf16".
        quantize: Glob patterns of the tensors that fp8 is for, in place of the linear layers, by
            their names in the checkpoint. One that begins with "!" leaves tensors out.
        exponents: Of some tensors, which are then served in fp8 whatever the patterns say. The
            others have the run's, or the least that their first masters allow.
    """

    _METHOD = "Publish"
    _RESPONSE = PublishResponse

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str = "default",
        seed: int | None = None,
        mode: Mode | None = None,
        redraw_every: int | None = None,
        keep: Sequence[str] | None = None,
        rank: int = 0,
        world_size: int = 1,
        ties: Sequence[Sequence[str]] | None = None,
        files: Files | None = None,
        afresh: bool = False,
        launch: str | None = None,
        transport: Transport = "auto",
        timeout: float = 120.0,
        connect_timeout: float = 3.0,
        credentials: Credentials | None = None,
        expect: Tensors | None = None,
        layout: Sequence[SavedTensor] | None = None,
        format: Format | None = None,
        quantize: Sequence[str] | None = None,
        exponents: Mapping[str, int] | None = None,
    ) -> None:
        if launch is None:
            launch = os.environ.get("UNSTICK_LAUNCH") or os.environ.get("TORCHELASTIC_RUN_ID", "")
        self._join = weights_pb2.Join(
            run=_checks.text("run", run),
            rank=_checks.whole("rank", rank, bits=32),
            world_size=_checks.whole("world_size", world_size, least=1, bits=32),
            launch=_checks.text("launch", launch),
            files=model_files_of(files),
        )
        if layout is not None:
            self._join.layout.CopyFrom(layout_message(layout))
        settings = self._join.settings
        settings.afresh = bool(afresh)
        if seed is not None:
            settings.seed = _checks.whole("seed", seed)
        if mode is not None:
            settings.mode = mode_number(mode)
        if redraw_every is not None:
            settings.redraw_every = _checks.whole("redraw_every", redraw_every, least=1)
        if keep is not None:
            settings.keep.SetInParent()
            settings.keep.patterns.extend(_checks.texts("keep", keep))
        if format is not None:
            settings.format = format_number(format)
        settings.quantize.extend(_checks.texts("quantize", quantize or ()))
        settings.exponents.update(_fp8.check_exponents(exponents or {}))
        self._ties = [_checks.texts("a tie", names) for names in ties or ()]
        self._registration: _Registration | None = None
        self._has_saturated = rank != 0  # One warning is enough.
        self._describer = Describer(writable=False)
        if expect is not None:
            self._join.expected.CopyFrom(_expected(Shards(expect, writable=False), exponents or {}))
        gpu = self._join.expected.gpu
        super().__init__(address, transport, timeout, connect_timeout, credentials, gpu)
        self._join.ClearField("expected")  # Later the run itself has taken the room.

    def publish(self, tensors: Tensors, step: int) -> Version:
        """Publishes this rank's tensors, which are only read. All ranks give the same step.

        Tensors on a GPU are read after the work on PyTorch's current stream. It returns once
        the version is committed. If it is refused, every rank raises with the reason, and the
        previous version stays current. It is safe to retry.

        Nothing may write to the tensors meanwhile, or the version would mix two steps. It is
        refused if PyTorch's version counters show such a write, but they do not show all.
        """
        step = _checks.whole("step", step)
        begin = weights_pb2.Begin(step=step, timeout_seconds=self._timeout)
        try:
            shards = self._describer.describe(tensors)
            _native.await_streams(shards, self._patience)
        except errors.UnstickError as problem:
            self._tell_the_others(begin, problem)
            raise
        begin.gpu = _native.uuid_of(shards.gpu)
        watch = WriteWatch(shards)
        response = self._exchange(
            lambda session: self._step(session, begin, shards, watch), begin.gpu
        )
        if not response.HasField("committed"):
            raise errors.from_code(response.failure.code, response.failure.message)
        version = version_of(response.committed)
        self._warn_of_saturation(version)
        return version

    def _warn_of_saturation(self, version: Version) -> None:
        if version.format == "fp8" and version.counts.saturated and not self._has_saturated:
            self._has_saturated = True
            message = (
                f"version {version} has weights that are too large for their fp8 exponents, and "
                "are clamped: `unstick doctor` says where, and what to do"
            )
            warnings.warn(message, errors.UnstickWarning, stacklevel=3)

    def _greet(self, session: Session[PublishResponse]) -> None:
        self._join.transport = self._transport
        session.send(PublishRequest(join=self._join))
        response = session.receive_due(self._patience, "joined", "failure")
        if response.HasField("failure"):
            raise errors.from_code(response.failure.code, response.failure.message)
        self._join.resume.CopyFrom(response.joined.epoch)

    def _forget(self) -> None:
        self._registration = None

    def _tell_the_others(self, begin: weights_pb2.Begin, problem: Exception) -> None:
        def attempt(session: Session[PublishResponse]) -> None:
            self._forget()
            session.send(PublishRequest(begin=begin))
            session.receive_due(self._patience, "failure")

        begin.error = str(problem).encode(errors="replace").decode()
        # If even this fails they time out, and `problem` is still what the caller needs to know.
        with contextlib.suppress(errors.UnstickError):
            self._exchange(attempt)

    def _step(
        self,
        session: Session[PublishResponse],
        begin: weights_pb2.Begin,
        shards: Shards,
        watch: WriteWatch,
    ) -> PublishResponse:
        for _ in range(2):
            response = self._attempt(session, begin, shards, watch)
            if response.HasField("committed"):
                self._join.settings.afresh = False
                break
            self._forget()
            # Then a newer launch took our turn. Unless it commits, the step can go ahead.
            if not errors.is_unavailable(response.failure.code):
                break
        return response

    def _attempt(
        self,
        session: Session[PublishResponse],
        begin: weights_pb2.Begin,
        shards: Shards,
        watch: WriteWatch,
    ) -> PublishResponse:
        request = PublishRequest(begin=begin)
        file = None
        if self._registration is None or not self._registration.fits(shards):
            self._registration = None
            request.begin.layout.CopyFrom(shards.layout())
            for names in self._ties:
                request.begin.layout.ties.add(names=names)
            settings = self._join.settings
            if settings.format == model_pb2.FORMAT_FP8 and _fp8.NO_OTHERS not in settings.quantize:
                request.begin.layout.exponents.extend(_native.exponents(shards))
            file, offsets = locate(shards)
            request.begin.file_offsets.extend(offsets)
        session.send(request)
        response = session.receive_due(self._patience, "ready", "failure")
        if response.HasField("failure"):
            return response

        if self._registration is None:
            self._registration = _adopt(session, response.ready.plan, shards, file)
            self._warn_of_detour(session, shards)
        for warning in response.ready.warnings:
            warnings.warn(warning, errors.UnstickWarning, stacklevel=7)
        ring = self._registration.ring
        if response.ready.HasField("gpu_ring"):
            ring = map_buffer(
                session.connection, response.ready.gpu_ring, shards.gpu, writable=True
            )
        try:
            self._send_chunks(session, self._registration, ring, shards)
        finally:
            let_go(ring)
        finish = weights_pb2.Finish()
        if (name := watch.written()) is not None:
            finish.error = (
                f"tensor {name!r}, or memory that it is a view of, was written to while it was "
                "being published: let publish return first, or publish a copy"
            )
        session.send(PublishRequest(finish=finish))
        due = "failure" if finish.error else "committed"
        response = session.receive_due(self._patience, due, "failure")
        if response.HasField("committed") and response.committed.step != begin.step:
            raise errors.UnstickError(
                f"the sidecar committed step {response.committed.step} instead of {begin.step}"
            )
        return response

    def _send_chunks(
        self,
        session: Session[PublishResponse],
        registration: _Registration,
        ring: _native.Buffer | None,
        shards: Shards,
    ) -> None:
        total, chunk_size, slots = (
            registration.plan.size,
            registration.plan.chunk_size,
            registration.plan.slots,
        )
        offsets = range(0, total, chunk_size)
        for number, offset in enumerate(offsets):
            if number >= slots:
                session.receive_due(self._patience, "chunk_taken")
            size = min(chunk_size, total - offset)
            request = PublishRequest(chunk=weights_pb2.Chunk(offset=offset))
            if registration.file is not None:
                pass  # The sidecar reads it in place.
            elif ring is not None:
                slot = ring.part(number % slots * chunk_size, size)
                _native.gather(shards, registration.entries, offset, slot)
            else:
                data = np.zeros(size, np.uint8)
                _native.gather(shards, registration.entries, offset, _native.host_buffer(data))
                request.chunk.data = data.tobytes()
            session.send(request)
        for _ in offsets[:slots]:
            session.receive_due(self._patience, "chunk_taken")


def _expected(shards: Shards, in_fp8: Mapping[str, int]) -> weights_pb2.Expected:
    """It takes every float32 tensor for rounded, since those that are kept are small."""
    expected = weights_pb2.Expected(gpu=_native.uuid_of(shards.gpu))
    for name, memory, _ in shards.entries:
        size = memory.elements * memory.element_size
        expected.master_bytes += size
        rounded = size // (4 if name in in_fp8 else 2)
        expected.served_bytes += rounded if memory.dtype == model_pb2.DTYPE_FLOAT32 else size
    return expected


def _places(shards: Shards) -> bytes:
    """Each shard's address, and whether it has strides."""
    return shards.table[:, [0, 3]].tobytes()


def _fits(plan: weights_pb2.StreamPlan, shards: Shards) -> bool:
    """Whether the plan has room for all their elements, and cuts none in two."""
    if len(plan.shard_offsets) != len(shards) or not plan.slots or not plan.chunk_size:
        return False
    cut = plan.chunk_size if plan.chunk_size < plan.size else 0
    end = 0
    for offset, (_, memory, _) in zip(plan.shard_offsets, shards.entries, strict=True):
        if offset < end or offset % memory.element_size or cut % memory.element_size:
            return False
        end = offset + memory.elements * memory.element_size
    return end <= plan.size


def _adopt(
    session: Session[PublishResponse],
    plan: weights_pb2.StreamPlan,
    shards: Shards,
    file: MemoryFile | None,
) -> _Registration:
    if not _fits(plan, shards):
        raise errors.UnstickError("the sidecar's plan does not fit the shards")
    if file is not None and plan.file_ticket:
        hand_over(session.connection, plan.file_ticket, file.descriptor)
        nothing = np.empty(0, np.uint64)
        return _Registration(
            shards.signature, plan, nothing, None, weakref.ref(file), _places(shards)
        )
    if file is not None:
        message = (
            "the masters are copied after all: to be read in place they must all be contiguous "
            "in one shared_copy, and the sidecar must be on this host's CPU"
        )
        warnings.warn(message, errors.UnstickWarning, stacklevel=8)
    entries = [
        (offset, memory.elements, memory.element_size)
        for offset, (_, memory, _) in zip(plan.shard_offsets, shards.entries, strict=True)
    ]
    shared = plan.HasField("ring")
    ring = (
        map_buffer(session.connection, plan.ring, _native.HOST, writable=True) if shared else None
    )
    return _Registration(
        shards.signature, plan, np.array(entries, np.uint64), ring, declined=file is not None
    )
