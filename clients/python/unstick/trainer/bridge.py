"""Keeps a trainer's forward weights and the engines' versions in step with its masters."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from unstick import _checks, errors
from unstick._mismatch import PerToken, Report, RolloutVersion
from unstick.client import Client
from unstick.layout import SavedTensor
from unstick.records import Mode, Version
from unstick.stats import Alarm, Figures
from unstick.trainer import engines, refusals, saving, whole_tensors
from unstick.trainer.background import in_background
from unstick.trainer.channel import NO_ANSWER, Outage
from unstick.trainer.joining import Terms, open_channel
from unstick.trainer.monitor import Monitor
from unstick.trainer.options import Options, check_count, check_seconds
from unstick.trainer.pieces import Piece, Setup, forward_of, masters_of, some
from unstick.trainer.ranks import Ranks

if TYPE_CHECKING:
    from typing_extensions import Self

_POLL_SECONDS = 0.02
_PROBE_SECONDS = 5.0
_HURRY_SECONDS = 1.0


class State(NamedTuple):
    """What the forward weights are a function of."""

    step: int
    mark: object


class _Delivery(NamedTuple):
    state: State
    version: Version | None
    outage: Outage | None


class _Weights(NamedTuple):
    """The forward weights at some moment, and the version that they were known to be by then."""

    state: State | None
    version: Version | None


class _Look(NamedTuple):
    """Rank 0's view of a wait for the engines."""

    awaited: list[str]
    weights_lost: bool
    too_late: bool
    laggards: Sequence[str] = ()
    """The names of those among `awaited` that are there, and behind."""
    lacking: int = 0
    """The version that a registered engine among them lacks, or 0."""


class Bridge:
    """A trainer's link to its sidecars. Calls marked collective must be made by all ranks."""

    def __init__(
        self,
        setup: Setup,
        step: Callable[[], int],
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._setup, self._step, self._ranks = setup, step, ranks
        self._entries = whole_tensors.entries_of(setup.pieces(), ranks)
        with ranks.together():
            self._options = options = self._completed(options, terms)
        self._rounding = terms.rounding
        self._channel = open_channel(setup.pieces(), options, terms, ranks, stack)
        self._monitor = Monitor(self._channel.address, options.run, options.credentials)
        stack.callback(self._monitor.close)
        self._stack = stack.pop_all()
        self._closed = False
        self._filled: State | None = None
        self._pending: Future[_Delivery] | None = None
        self._written_aside = False  # By a background load, since the last refresh.
        self._version: Version | None = None
        self._published: State | None = None  # What that version was made from.
        self._last_pass: _Weights | None = None
        self._missed = False  # The last step that was due did not become a version.
        self._owed = True  # Since the last version, masters were loaded or a step refused.
        self._excused: dict[str, int] = {}
        self._lent = False  # The sidecar has handed its GPU memory to an engine.
        self._waited = 0.0  # For engines, since the last version.

    @property
    def address(self) -> str:
        """Where engines and the command line find the sidecars."""
        return self._channel.address

    @property
    def run(self) -> str:
        return self._options.run

    @property
    def mode(self) -> Mode:
        """How the masters are rounded, which may have been inherited from the run."""
        return self._rounding.mode

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def step(self) -> int:
        """The step whose bits the forward pass computes with."""
        return self._step()

    @property
    def version(self) -> Version | None:
        """The last version that this trainer published, once any that is under way has ended."""
        self._settle()
        return self._version

    @property
    def forward_version(self) -> Version | None:
        """The version that the forward weights are. None at a step that was not published."""
        self._settle()
        return self._forward_weights().version

    @property
    def entries(self) -> list[whole_tensors.Entry]:
        """Each served tensor's names, shape and dtype."""
        return list(self._entries)

    @property
    def layout(self) -> list[SavedTensor]:
        """Those tensors of the model's checkpoint that differ from the `entries`."""
        return list(self._options.layout or ())

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, part_size: str | int = "5GB"
    ) -> None:
        """Collective. Rank 0 writes the model that is served, as its checkpoint is laid out.

        It publishes the current step, but also works while the sidecars are away. The folder must
        be new, empty, or an earlier such output.
        """
        self._check_savable()
        served = self._served()
        stream = self.whole_tensors("save_pretrained", torch.device("cpu"), only_first=True)
        with self._ranks.together():
            try:
                if self._ranks.rank == 0:
                    saving.write_model(folder, served, self._options.files, stream, part_size)
            finally:
                for _ in stream:  # The other ranks go through all of it.
                    pass

    def record_rounding(self, folder: str | os.PathLike[str]) -> None:
        """Notes how the masters are served now, in the folder in which they have been saved.

        `unstick round FOLDER OUT` then gives those bits. On other ranks than 0 it does nothing.
        """
        if self._ranks.rank == 0:
            saving.write_record(Path(folder), self._served(), self._setup.pieces())

    def publish(self) -> Version | None:
        """Collective. Makes the current step a version. None if the sidecars are away."""
        self._check_open()
        self._begin_publishing()
        self._refresh()
        return None if self._missed else self._version

    def wait_for_engines(
        self, count: int = 1, *, ahead: int = 0, timeout: float | None = None
    ) -> Version:
        """Collective. Waits until `count` engines are connected, and all hold the last version.

        They may be `ahead` versions behind it, or asleep. It first publishes if nothing has been
        published since the masters were loaded, or if the sidecars have lost the weights.
        """
        self._check_open()
        check_count("count", count)
        check_count("ahead", ahead)
        timeout = check_seconds("timeout", self._options.timeout if timeout is None else timeout)
        self._refresh()
        if self._ranks.any(self._owed or self._missed)[0]:
            self.publish()
        if awaited := self._await(count, ahead, timeout, patient=True):
            raise errors.DeadlineError(f"waited {timeout:g} s for {some(awaited)}")
        assert self._version is not None
        return self._version

    def beside_engine(self, name: str, device: torch.device) -> whole_tensors.Stream:
        """As `whole_tensors`, for an engine on the trainer's own GPUs.

        The sidecars then hand their GPU memory back, until the next such call.
        """
        gpu = device.index if device.type == "cuda" else None
        if self._lent and (problem := self._channel.lend_gpu(gpu, back=True)):
            _warn(f"the sidecar works on from host memory: {problem}")
        self._lent = False
        stream = self.whole_tensors(name, device)

        def then_lend() -> whole_tensors.Stream:
            yield from stream
            if self._missed:  # The sidecars are away.
                return
            self._lent = True
            if problem := self._channel.lend_gpu(gpu):
                _warn(f"the sidecar has not handed its GPU memory back: {problem}")

        return then_lend()

    def whole_tensors(
        self, name: str, device: torch.device, *, only_first: bool = False
    ) -> whole_tensors.Stream:
        """Collective. Publishes now, and yields each served tensor whole, as the subscriber `name`.

        All ranks must exhaust it. With `only_first`, ranks other than 0 may be given nothing.
        """
        version, limit = self.publish(), whole_tensors.BUCKET_BYTES
        ranks, entries = self._ranks, self._entries

        def loaded(number: int) -> Generator[tuple[whole_tensors.Entry, torch.Tensor], None, None]:
            if ranks.rank == 0 or not only_first:
                with self._channel.subscriber(name, 3.0, alone=only_first) as subscriber:
                    yield from whole_tensors.from_sidecar(
                        subscriber, entries, number, device, limit
                    )

        def stream() -> whole_tensors.Stream:
            rest: Sequence[whole_tensors.Entry] = entries
            if version is not None:
                with contextlib.closing(loaded(version)) as mine:
                    cut = yield from whole_tensors.while_all_have_it(ranks, entries, mine, limit)
                if cut is None:
                    return
                rest = cut.rest
                _warn(f"{name} gets the rest of its weights from the ranks: {cut.reason}")
            yield from whole_tensors.from_ranks(ranks, rest, self._setup.pieces(), device)

        return stream()

    def report_mismatch(
        self,
        trainer_log_probs: PerToken,
        rollout_log_probs: PerToken,
        *,
        rollout_version: RolloutVersion,
        mask: PerToken | None = None,
        temperature: float = 1.0,
        trainer_version: int | None = None,
    ) -> bool:
        """As `Client.report_mismatch`, from any ranks. False if it was dropped, as in an outage.

        By default the trainer's version is that of the last forward pass, or with `attach_masters`
        of the last `update`. If those weights were not published, the tokens go to the last
        version with an unknown lag.
        """
        self._check_open()
        report = Report(trainer_log_probs, rollout_log_probs, mask, temperature, rollout_version)
        if trainer_version is not None:
            _checks.whole("trainer_version", trainer_version, least=1)
            version = trainer_version
        elif (own := self._version_of_last_pass()) is not None:
            version = own
        elif self._version is not None:
            report.forget_versions()
            version = self._version
        else:
            if not self._missed:
                _warn("a mismatch report was dropped, since this trainer has published no version")
            return False

        def send(client: Client) -> bool:
            client._send_report(report, version)
            return True

        return not self._missed and bool(self._monitor.ask(send))

    def stats(self, *, prefix: str = "", histograms: bool = False) -> Figures:
        """As `Client.stats`, from any ranks. Empty before the first version, and in an outage."""
        if not self._can_ask():
            return {}
        return self._monitor.ask(lambda c: c.stats(prefix=prefix, histograms=histograms)) or {}

    def alarms(self) -> list[Alarm]:
        """As `Client.alarms`, from any ranks. Empty before the first version, and in an outage."""
        return (self._can_ask() and self._monitor.ask(Client.alarms)) or []

    def close(self) -> None:
        """Detaches from the trainer, and ends the sidecars that `attach` started."""
        self._closed = True
        with self._stack:
            pending, self._pending = self._pending, None
            if pending is not None and (version := pending.result().version) is not None:
                self._version = version

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise errors.UnstickError("this bridge is closed")

    def _completed(self, options: Options, terms: Terms) -> Options:
        """With what the model itself can tell."""
        return options

    def _check_savable(self) -> None:
        """Raises if the model's own class could not read what `save_pretrained` would write."""

    def _served(self) -> saving.Served:
        self._check_open()
        return saving.Served(
            self._rounding, self._step(), self._channel.keep, self._entries, self.layout
        )

    def _can_ask(self) -> bool:
        self._check_open()
        return self.version is not None and not self._missed

    def _forward_weights(self) -> _Weights:
        return _Weights(self._filled, self._version if self._filled == self._published else None)

    def _version_of_last_pass(self) -> Version | None:
        state, version = self._last_pass or self._forward_weights()
        # Its weights may have been published since.
        return version or (self._version if state == self._published else None)

    def _observe(self) -> State:
        return State(self._step(), self._setup.mark())

    def _advance(self, *, resumed: bool = False) -> None:
        """Collective. The masters are at a new step."""
        options = self._options
        self._settle()
        every = options.publish_every
        if every is None or not (resumed or self._missed or self._step() % every == 0):
            self._owed |= resumed
            self._fill(self._observe())
            return
        ahead = None if resumed else options.max_ahead
        if ahead and self._all_within(ahead - 1):
            # Asked beforehand, since an engine holds nothing while it loads the new version.
            ahead = None
        self._begin_publishing()
        if ahead is not None:
            self._refresh()
            if awaited := self._await(0, ahead, options.timeout, patient=False):
                _warn(f"waited {options.timeout:g} s for {some(awaited)}; training goes on")

    def _refresh(self) -> None:
        """Makes the forward weights right, whatever has happened to the masters."""
        self._settle()
        if self._written_aside:
            # A prefetch may have gathered them meanwhile. All ranks must drop it or none, so
            # this is not left to `_settle`, which one rank may have reached before the prefetch.
            self._setup.release()
            self._written_aside = False
        if (state := self._observe()) != self._filled:
            self._owed |= self._filled is not None
            self._fill(state)

    def _fill(self, state: State) -> None:
        self._filled = None
        self._setup.release()
        self._rounding.fill(self._pieces(), state.step)
        self._filled = state

    def _pieces(self) -> list[Piece]:
        refusals.check_shapes(pieces := self._setup.pieces(), self._entries)
        return pieces

    def _to_publish(self) -> Sequence[Piece]:
        return self._pieces()

    def _begin_publishing(self) -> None:
        self._settle()
        with self._ranks.together():
            state = self._observe()
            self._setup.release()
            pieces = self._to_publish()
        self._filled, self._owed, self._written_aside = None, True, True

        def commit() -> Version | Outage:
            return self._channel.commit(masters_of(pieces), state.step)

        def deliver(outcome: Version | Outage) -> _Delivery:
            if isinstance(outcome, Outage):
                return _Delivery(state, None, outcome)
            return _Delivery(state, outcome, self._channel.load(forward_of(pieces), outcome))

        if self._options.overlap:
            self._pending = in_background(lambda: deliver(commit()))
        else:
            outcome = commit()
            self._pending = in_background(lambda: deliver(outcome))
            if isinstance(outcome, Outage):
                self._refresh()

    def _settle(self) -> None:
        """Waits for what is under way, and reports how it went."""
        if self._pending is None:
            return
        self._pending.exception()  # If this is interrupted, the work is still pending.
        pending, self._pending = self._pending, None
        state, version, outage = pending.result()
        was_away, self._missed = self._missed, version is None
        if version is not None:
            if self._version is not None and self._version.ledger_id != version.ledger_id:
                self._excused = {}  # Its numbers are the old ledger's.
            self._version, self._published, self._owed = version, state, False
            self._waited = 0.0
            self._monitor.wake()
        if outage is None:
            self._filled = state
            if was_away and self._ranks.rank == 0:
                print(f"unstick: publishing has resumed at step {state.step}", file=sys.stderr)
        elif version is not None or not was_away:
            what = "published" if version is None else "loaded from the sidecar"
            _warn(
                f"step {state.step} was not {what}: {outage.reason}. Training goes on with the "
                "same bits, rounded in this process, until the sidecars are back"
            )

    def _all_within(self, ahead: int) -> bool:
        return not self._shared_look(0, ahead, math.inf, False).awaited

    def _await(self, count: int, ahead: int, timeout: float, *, patient: bool) -> list[str]:
        """Returns who did not come in time. Only if `patient` does it wait out an outage."""
        start = hurry_at = time.monotonic()
        deadline = start + timeout
        last_behind: Sequence[str] = ()
        while True:
            look = self._shared_look(count, ahead, deadline, patient)
            if look.weights_lost and not patient:
                return []
            last_behind = look.laggards or last_behind
            if look.lacking and self._ranks.rank == 0 and time.monotonic() >= hurry_at:
                self._channel.hurry_engines(look.lacking)
                hurry_at = time.monotonic() + _HURRY_SECONDS
            if not look.awaited or look.too_late:
                if last_behind and not look.weights_lost:
                    self._note_wait(time.monotonic() - start, last_behind)
                return look.awaited
            if look.weights_lost:
                self.publish()
                start = time.monotonic()  # An outage is no engine's doing.
            time.sleep(_POLL_SECONDS)

    def _note_wait(self, seconds: float, laggards: Sequence[str]) -> None:
        self._waited += seconds
        if self._ranks.rank == 0 and self._version is not None:
            self._channel.report_wait(self._version, self._waited, some(laggards))

    def _shared_look(self, count: int, ahead: int, deadline: float, patient: bool) -> _Look:
        return _Look(*self._ranks.from_first(lambda: self._look(count, ahead, deadline, patient)))

    def _look(self, count: int, ahead: int, deadline: float, patient: bool) -> _Look:
        too_late = time.monotonic() >= deadline
        status = None
        if not self._missed:
            with contextlib.suppress(*NO_ANSWER):
                status = self._channel.status()
        if not (
            status
            and status.current
            and status.current.weights_held
            and self._version
            and status.current.ledger_id == self._version.ledger_id
        ):
            return _Look([f"the sidecars at {self.address}"], True, too_late)
        # An engine that has loaded nothing yet is behind by any measure, if it is asked for.
        needed = max(self._version - ahead, int(patient))
        behind = engines.laggards(status, needed)
        if not patient:
            behind, self._excused = engines.excuse(behind, self._excused, too_late=too_late)
        awaited = [str(one) for one in behind]
        if (present := engines.count_engines(status)) < count:
            awaited.append(f"{count - present} of {count} engines to connect")
        # The status is as of the last poll, since which an engine may have woken or restarted.
        if patient and status.engines and not awaited:
            doubt = self._channel.doubt_about_engines(needed, _PROBE_SECONDS)
            awaited = [] if doubt is None else [f"the registered engines ({doubt})"]
        lacking = needed if any(one.registered for one in behind) else 0
        return _Look(awaited, False, too_late, [one.who for one in behind], lacking)


def _warn(message: str) -> None:
    warnings.warn(message, errors.UnstickWarning, stacklevel=2)
