"""What the sidecar reports: versions, manifests and status."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal, TypeAlias, cast, get_args

from unstick._memory import DTYPE_NAMES
from unstick.errors import RefusedError
from unstick.v1 import control_pb2, engines_pb2, model_pb2

Mode: TypeAlias = Literal["stochastic", "held", "nearest", "fp16"]
Format: TypeAlias = Literal["bf16", "fp8"]
Transport: TypeAlias = Literal["auto", "shared", "stream"]
Deltas: TypeAlias = Literal["auto", "always", "never"]
Verification: TypeAlias = Literal["read-back", "received", "unverified"]
Route: TypeAlias = Literal["auto", "plugin", "nccl", "folder"]
InFlight: TypeAlias = Literal["drain", "abort", "keep"]
EngineState: TypeAlias = Literal[
    "waiting", "updating", "serving", "asleep", "unreachable", "failed"
]


def mode_number(mode: Mode) -> "model_pb2.Mode.ValueType":
    return model_pb2.Mode.Value(f"MODE_{_one_of('mode', mode, Mode)}")


def format_number(name: Format) -> "model_pb2.Format.ValueType":
    return model_pb2.Format.Value(f"FORMAT_{_one_of('format', name, Format)}")


def route_number(route: Route) -> "engines_pb2.EngineRoute.ValueType":
    word = _one_of("route", route, Route).replace("AUTO", "UNSPECIFIED")
    return engines_pb2.EngineRoute.Value(f"ENGINE_ROUTE_{word}")


def in_flight_number(in_flight: InFlight) -> "engines_pb2.InFlight.ValueType":
    return engines_pb2.InFlight.Value(f"IN_FLIGHT_{_one_of('in_flight', in_flight, InFlight)}")


def _one_of(argument: str, word: str, words: object) -> str:
    if word not in get_args(words):
        raise RefusedError(f"{argument} must be one of {', '.join(get_args(words))}, not {word!r}")
    return word.upper()


def _word(constant: str) -> str:
    """VERIFICATION_READ_BACK is "read-back"."""
    return constant.split("_", 1)[1].lower().replace("_", "-")


@dataclass(frozen=True)
class Counts:
    """Exact counts over a version's rounded tensors."""

    rounded: int
    changed: int | None
    """Served weights that differ from the previous version's, if that was at hand."""
    on_grid: int
    saturated: int


class Version(int):
    """A version's number, which also carries the ledger's record of it."""

    run: str
    step: int
    epoch: int
    digest: str
    commit_time: datetime
    seed: int
    mode: Mode
    redraw_every: int
    tensors: int
    bytes: int
    world_size: int
    counts: Counts
    ingest_seconds: float
    round_seconds: float
    weights_held: bool
    ledger_id: str
    """A number names a version only within one ledger."""
    on_disk: bool = False
    """The sidecars can read it from disk. Only `Client.versions` and `pin` look afresh."""
    pinned: bool = False
    rollback_of: int | None = None
    """The version whose bits it has, if no trainer published it."""
    format: Literal[Format, "fp16"] = "bf16"
    """What its linear layers are served in."""

    @property
    def number(self) -> int:
        return int(self)


def version_of(record: model_pb2.Version) -> Version:
    version = Version(record.number)
    version.run = record.run
    version.step = record.step
    version.epoch = record.epoch
    version.digest = record.digest
    version.commit_time = record.commit_time.ToDatetime(timezone.utc)
    version.seed = record.seed
    version.mode = cast(Mode, _word(model_pb2.Mode.Name(record.mode)))
    sixteen_bits: Literal["bf16", "fp16"] = "fp16" if version.mode == "fp16" else "bf16"
    version.format = "fp8" if record.format == model_pb2.FORMAT_FP8 else sixteen_bits
    version.redraw_every = record.redraw_every
    version.tensors = record.tensors
    version.bytes = record.bytes
    version.world_size = record.world_size
    counts = record.counts
    changed = counts.changed if counts.HasField("changed") else None
    version.counts = Counts(counts.rounded, changed, counts.on_grid, counts.saturated)
    version.ingest_seconds = record.ingest_seconds
    version.round_seconds = record.round_seconds
    version.weights_held = record.weights_held
    version.ledger_id = record.ledger_id
    version.on_disk, version.pinned = record.on_disk, record.pinned
    version.rollback_of = record.rollback_of or None
    return version


def identity_of(version: object) -> model_pb2.VersionIdentity:
    """What tells it from other versions of its number. Empty for a plain number."""
    # One that was pickled by an earlier release has no ledger.
    return model_pb2.VersionIdentity(
        ledger_id=getattr(version, "ledger_id", ""), digest=getattr(version, "digest", "")
    )


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a manifest. Dtypes have PyTorch's names."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    served_dtype: str
    aliases: tuple[str, ...]
    exponent: int | None = None
    """Of a tensor that is served in fp8, and of its scale, whose entries are all 2**exponent."""


def tensor_info_of(tensor: model_pb2.Tensor, mode: int = model_pb2.MODE_STOCHASTIC) -> TensorInfo:
    dtype = DTYPE_NAMES[tensor.dtype]
    rounded = "float16" if mode == model_pb2.MODE_FP16 else "bfloat16"
    exponent = tensor.exponent if tensor.HasField("exponent") else None
    served = dtype if not tensor.rounded else rounded if exponent is None else "float8_e4m3fn"
    shape, aliases = tuple(tensor.shape), tuple(tensor.aliases)
    return TensorInfo(tensor.name, shape, dtype, served, aliases, exponent)


@dataclass(frozen=True)
class Lag:
    """How far a subscriber or an engine is behind `wanted`, its run's current version."""

    wanted: int
    versions: int
    steps: int
    """0 if the run has gone back."""
    seconds: float = field(compare=False)
    """For how long it could have taken a newer version, and has not."""


@dataclass(frozen=True)
class LoadStages:
    """A load's seconds: waiting for other sidecars, copying, and checking the digests."""

    transfer: float
    load: float
    verify: float | None


def _lag_of(status: control_pb2.SubscriberStatus | engines_pb2.EngineStatus) -> Lag | None:
    lag = status.lag
    return Lag(lag.wanted, lag.versions, lag.steps, lag.seconds) if status.HasField("lag") else None


def _last_seen(status: control_pb2.SubscriberStatus | engines_pb2.EngineStatus) -> datetime | None:
    return status.last_seen.ToDatetime(timezone.utc) if status.HasField("last_seen") else None


def _stages_of(status: control_pb2.SubscriberStatus) -> LoadStages | None:
    if not status.HasField("stages"):
        return None
    stages = status.stages
    verify = stages.verify if stages.HasField("verify") else None
    return LoadStages(stages.transfer, stages.load, verify)


@dataclass(frozen=True)
class SubscriberStatus:
    """One rank of a subscriber. `verification` covers the `tensors` of its last load."""

    name: str
    rank: int
    world_size: int
    connected: bool
    transport: Transport
    loading: int | None
    held: int | None
    verification: Verification
    tensors: int
    error: str | None
    sidecar: str = ""
    bytes_delivered: int = 0
    """By its last load. Tensors that it still held unchanged do not count."""
    bytes_fetched: int = 0
    """The part of those that came from other sidecars."""
    bytes_streamed: int = 0
    """What they took in gRPC's messages, which deltas make less."""
    lag: Lag | None = None
    """None if it has left, loads by number, or the run has no version."""
    stages: LoadStages | None = None
    wrong_weights: str | None = None
    """Which digests differed, until a later load has been verified."""
    waiting: bool = False
    """For a version to be committed."""
    left: bool = False
    """It said goodbye."""
    heartbeats: bool = False
    """It sends them, so `last_seen` stays recent while it runs."""
    last_seen: datetime | None = field(default=None, compare=False)
    slices_stored: bool = False
    """Its sidecar stores its slices, and gets them at each commit."""
    slices_staged: str | None = None
    """If they are fetched at each load instead: why."""
    by_number: bool = False
    """Its last load named its version, so it is not expected to keep up."""


@dataclass(frozen=True)
class SidecarStatus:
    """A member, as of its last heartbeat."""

    name: str
    host: str
    device: str
    gpu: str | None
    addresses: tuple[str, ...]
    lost: str | None
    """Why it is no longer a member."""


def sidecar_status_of(member: control_pb2.MemberStatus) -> SidecarStatus:
    sidecar = member.sidecar
    return SidecarStatus(
        name=sidecar.name,
        host=member.host,
        device=sidecar.device,
        gpu=sidecar.gpu or None,
        addresses=tuple(member.addresses),
        lost=member.lost or None,
    )


@dataclass(frozen=True)
class EngineStatus:
    """A server that the coordinator drives."""

    name: str
    url: str
    run: str
    kind: str | None
    release: str | None
    route: Route
    ranks: int | None
    state: EngineState
    serving: int | None
    """The version that it answers with."""
    verification: Verification
    tensors_read_back: int
    tensors_received: int
    received: tuple[str, ...]
    """The first few of the tensors that arrived intact and cannot be read back."""
    error: str | None
    last_fault: str | None
    """Unlike `error`, it stays after a recovery."""
    loads: int
    pause_seconds: float = 0.0
    """For how long its last load kept it paused, with the drain."""
    lag: Lag | None = None
    wrong_weights: str | None = None
    """How its weights were found to be wrong, until a later load succeeds."""
    last_seen: datetime | None = field(default=None, compare=False)
    """When it last answered."""
    serve_share: float = 0.0
    spaced_until: datetime | None = field(default=None, compare=False)
    """Until when `serve_share` keeps, or last kept, its next update back."""
    stale: str | None = None
    """What it computes with that no version updates, such as a draft model."""
    quantizes: str | None = None
    """Its method, if it quantizes the run's 16-bit weights for itself."""


def engine_status_of(engine: engines_pb2.EngineStatus) -> EngineStatus:
    route = engines_pb2.EngineRoute.Name(engine.route).removeprefix("ENGINE_")
    state = engines_pb2.EngineState.Name(engine.state).removeprefix("ENGINE_")
    return EngineStatus(
        name=engine.spec.name,
        url=engine.spec.url,
        run=engine.spec.run,
        kind=engine.kind or None,
        release=engine.release or None,
        route=cast(Route, _word(route)) if engine.route else "auto",
        ranks=engine.ranks or None,
        state=cast(EngineState, _word(state)),
        serving=engine.serving or None,
        verification=cast(Verification, _word(model_pb2.Verification.Name(engine.verification))),
        tensors_read_back=engine.tensors_read_back,
        tensors_received=engine.tensors_received,
        received=tuple(engine.received),
        error=engine.error or None,
        last_fault=engine.last_fault or None,
        loads=engine.loads,
        stale=engine.stale or None,
        quantizes=engine.quantizes or None,
        pause_seconds=engine.pause_seconds,
        lag=_lag_of(engine),
        wrong_weights=engine.wrong_weights or None,
        last_seen=_last_seen(engine),
        serve_share=engine.spec.serve_share,
        spaced_until=(
            engine.spaced_until.ToDatetime(timezone.utc)
            if engine.HasField("spaced_until")
            else None
        ),
    )


@dataclass(frozen=True)
class RunStatus:
    name: str
    current: Version | None
    epoch: int
    subscribers: tuple[SubscriberStatus, ...]
    last_refusal: str | None
    engines: tuple[EngineStatus, ...] = ()
    disagreement: str | None = None
    """The last refusal for replicas that disagreed, until a step is committed."""
    gave_way: str | None = None
    """If the current version has left memory to make room: how that came about."""


@dataclass(frozen=True)
class RunSummary:
    """One run, with the numbers of the ranks and engines that use it."""

    name: str
    current: Version | None
    publishers: int
    subscribers: int
    engines: int
    pinned: tuple[int, ...]


def run_summary_of(run: control_pb2.RunSummary) -> RunSummary:
    current = version_of(run.current) if run.HasField("current") else None
    users = run.publishers, run.subscribers, run.engines
    return RunSummary(run.name, current, *users, tuple(run.pinned))


def run_status_of(run: control_pb2.RunStatus) -> RunStatus:
    subscribers = tuple(
        SubscriberStatus(
            name=one.name,
            rank=one.rank,
            world_size=one.world_size,
            connected=one.connected,
            transport=cast(Transport, _word(model_pb2.Transport.Name(one.transport))),
            loading=one.loading or None,
            held=one.held or None,
            verification=cast(Verification, _word(model_pb2.Verification.Name(one.verification))),
            tensors=one.tensors,
            error=one.error or None,
            sidecar=one.sidecar,
            bytes_delivered=one.bytes_delivered,
            bytes_fetched=one.bytes_fetched,
            bytes_streamed=one.bytes_streamed,
            lag=_lag_of(one),
            stages=_stages_of(one),
            wrong_weights=one.wrong_weights or None,
            waiting=one.waiting,
            left=one.left,
            heartbeats=one.heartbeats,
            last_seen=_last_seen(one),
            slices_stored=one.slices_stored,
            slices_staged=one.slices_staged or None,
            by_number=one.by_number,
        )
        for one in run.subscribers
    )
    current = version_of(run.current) if run.HasField("current") else None
    engines = tuple(map(engine_status_of, run.engines))
    refusal, disagreement = run.last_refusal or None, run.disagreement or None
    return RunStatus(
        run.name,
        current,
        run.epoch,
        subscribers,
        refusal,
        engines,
        disagreement,
        run.gave_way or None,
    )
