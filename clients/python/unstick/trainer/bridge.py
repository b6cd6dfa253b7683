"""Keeps a trainer's forward weights and the engines' versions in step with its masters."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from unstick import errors
from unstick.layout import SavedTensor
from unstick.records import Format, Mode, Version
from unstick.trainer import engines, pretrained, refusals, saving, whole_tensors
from unstick.trainer.background import in_background
from unstick.trainer.channel import NO_ANSWER, Outage, digests_of
from unstick.trainer.exponents import Exponents
from unstick.trainer.joining import Terms, open_channel
from unstick.trainer.monitor import Monitor
from unstick.trainer.options import Options, check_count, check_seconds
from unstick.trainer.pieces import Piece, Rounding, Setup, forward_of, masters_of, some
from unstick.trainer.progress import Moment, Progress
from unstick.trainer.ranks import Ranks
from unstick.trainer.reporting import Reporting

_POLL_SECONDS = 0.02
_PROBE_SECONDS = 5.0
_HURRY_SECONDS = 1.0
_TELL_SECONDS = 1.0


class _Delivery(NamedTuple):
    moment: Moment
    version: Version | None
    outage: Outage | None
    digests: bytes = b""
    """Of this rank's forward weights, if they were loaded."""


class _WaitStatus(NamedTuple):
    """Rank 0's view of a wait for the engines."""

    awaited: list[str]
    weights_lost: bool
    too_late: bool
    laggards: Sequence[str] = ()
    """The names of those among `awaited` that are there, and behind."""
    lacking: int = 0
    """The version that a registered engine among them lacks, or 0."""


class Bridge(Reporting):
    """A trainer's link to its sidecars. Calls marked collective must be made by all ranks."""

    def __init__(
        self,
        setup: Setup,
        model: nn.Module | None,
        step: Callable[[], int],
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._setup, self._step, self._ranks = setup, step, ranks
        self._entries = whole_tensors.entries_of(setup.pieces(), ranks)
        with ranks.together():
            options, self._layout_problem = pretrained.describe(
                model, self._entries, options, terms.rounding.dtype, with_files=ranks.rank == 0
            )
        self._options, self._rounding = options, terms.rounding
        self._exponents = Exponents(setup, model, options, terms.rounding, ranks)
        self._channel = open_channel(setup.pieces(), options, terms, ranks, stack)
        self._monitor = Monitor(self._channel.address, options.run, options.credentials)
        stack.callback(self._monitor.close)
        self._stack = stack.pop_all()
        self._progress = Progress()
        self._last_pass: Progress | None = None
        self._pending: Future[_Delivery] | None = None
        self._written_aside = False  # By a background load, since the last refresh.
        self._digests = b""  # Of this rank's forward weights in the last version.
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
    def format(self) -> Format:
        """What the linear layers are served in, which may have been inherited too."""
        return self._rounding.format

    @property
    def step(self) -> int:
        """The step whose bits the forward pass computes with."""
        return self._step()

    @property
    def version(self) -> Version | None:
        self._settle()
        return self._progress.version

    @property
    def forward_version(self) -> Version | None:
        self._settle()
        return None if self.version is None else self._progress.version_at(self._moment())

    @property
    def entries(self) -> list[whole_tensors.Entry]:
        """Each served tensor's names, shape and dtype, with the scales of those in fp8."""
        return whole_tensors.in_fp8(self._entries, self.layout, self._rounding.exponents)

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
        if self._layout_problem:
            raise errors.RefusedError(f"{self._layout_problem}: give attach a layout=")
        stream = self.whole_tensors("save_pretrained", torch.device("cpu"), only_first=True)
        served = self._served()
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

    def follow_record(self, folder: str | os.PathLike[str], *, if_any: bool = False) -> None:
        """Collective. In fp8, takes the exponents of the checkpoint that training resumes from.

        Call it before the first step. It is refused if the run has others, and with `afresh` it
        takes none. With `if_any`, the folder need not have a record.
        """
        self._check_open()
        path, now = Path(folder), self._rounding
        if if_any and not self._ranks.from_first(lambda: saving.has_record(path)):
            return
        then = Rounding(*self._ranks.from_first(lambda: astuple(saving.recorded_rounding(path))))
        if "fp8" not in (then.format, now.format) or self._options.afresh:
            return
        if other := [n for n in ("format", "mode", "seed") if getattr(then, n) != getattr(now, n)]:
            _warn(f"{folder} was served with another {some(other)}, so its bits do not come again")
        if then.format == now.format and self._exponents.take(then.exponents, str(folder)):
            self._round_anew()

    def publish(self) -> Version | None:
        """Collective. Makes the current step a version. None if the sidecars are away."""
        self._check_open()
        self._begin_publishing()
        self._refresh()
        return None if self._in_outage() else self._progress.version

    def wait_for_engines(
        self, count: int = 1, *, ahead: int = 0, timeout: float | None = None
    ) -> Version:
        """Collective. Waits until `count` engines are connected, and all hold the last version.

        They may be `ahead` versions behind it, or asleep. It first publishes if nothing has been
        published since the masters were loaded, if a buffer has changed since this step was
        published, or if the sidecars have lost the weights.
        """
        self._check_open()
        check_count("count", count)
        check_count("ahead", ahead)
        timeout = check_seconds("timeout", self._options.timeout if timeout is None else timeout)
        self._refresh()
        if self._ranks.any(self._progress.owes_a_version)[0]:
            self.publish()
        if awaited := self._await(count, ahead, timeout, patient=True):
            raise errors.DeadlineError(f"waited {timeout:g} s for {some(awaited)}")
        assert self._progress.version is not None
        return self._progress.version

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
            if self._in_outage():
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
        ranks, entries = self._ranks, self.entries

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

    def close(self) -> None:
        """Detaches from the trainer, and ends the sidecars that `attach` started."""
        self._closed = True
        with self._stack:
            pending, self._pending = self._pending, None
            if pending is not None and (ended := pending.result()).version is not None:
                self._progress = self._progress.committed(
                    ended.moment, ended.version, read_back=ended.outage is None
                )

    def _served(self) -> saving.Served:
        self._check_open()
        return saving.Served(
            self._rounding, self._step(), self._channel.keep, self.entries, self.layout
        )

    def _last_version(self) -> Version | None:
        return self._progress.version

    def _in_outage(self) -> bool:
        return self._progress.in_outage

    def _version_of_last_pass(self) -> Version | None:
        then = self._last_pass or self._progress
        # Its weights may have been published since.
        return then.version_at(then.forward) or self._progress.version_at(then.forward)

    def _moment(self) -> Moment:
        return Moment(self._step(), self._setup.mark(), self._setup.unrounded_mark())

    def _advance(self, *, resumed: bool = False) -> None:
        """Collective. The masters are at a new step."""
        options = self._options
        self._settle()
        self._settle_exponents()
        every = options.publish_every
        if every is None or not (resumed or self._in_outage() or self._step() % every == 0):
            self._fill(self._moment(), loaded=resumed)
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
        moment, before = self._moment(), self._progress.forward
        changed = not moment.rounds_as(before)
        if self._ranks.any(changed)[0] if self._setup.derives_together else changed:
            self._fill(moment, loaded=before is not None)
        else:
            self._progress = self._progress.rounded(moment)

    def _fill(self, moment: Moment, *, loaded: bool) -> None:
        self._progress = (self._progress.loaded() if loaded else self._progress).rounded(None)
        self._setup.release()
        self._setup.derive()
        self._rounding.fill(pieces := self._pieces(), moment.step)
        self._progress = progress = self._progress.rounded(moment)
        # The same masters may have come back, as from an offload.
        if progress.may_recognize() and digests_of(forward_of(pieces)) == self._digests:
            self._progress = progress.recognized()

    def _pieces(self) -> list[Piece]:
        refusals.check_shapes(pieces := self._setup.pieces(), self._entries)
        return pieces

    def _to_publish(self) -> Sequence[Piece]:
        return self._pieces()

    def _settle_exponents(self) -> None:
        if self._exponents.settle():
            self._round_anew()

    def _round_anew(self) -> None:
        self._progress = self._progress.rounded(None)
        self._channel.close()  # The next step joins again, with the new exponents.

    def _begin_publishing(self) -> None:
        self._settle()
        self._settle_exponents()
        with self._ranks.together():
            moment = self._moment()
            self._setup.release()
            self._setup.derive()
            pieces = self._to_publish()
        self._progress, self._written_aside = self._progress.publishing(), True

        def commit() -> Version | Outage:
            return self._channel.commit(masters_of(pieces), moment.step)

        def deliver(outcome: Version | Outage) -> _Delivery:
            if isinstance(outcome, Outage):
                return _Delivery(moment, None, outcome)
            loaded = self._channel.load(forward_of(pieces), outcome)
            if isinstance(loaded, Outage):
                return _Delivery(moment, outcome, loaded)
            return _Delivery(moment, outcome, None, loaded)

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
        moment, version, outage, digests = pending.result()
        was_away, last = self._in_outage(), self._progress.version
        if version is None:
            self._progress = self._progress.missed()
        else:
            if last is not None and last.ledger_id != version.ledger_id:
                self._excused = {}  # Its numbers are the old ledger's.
            self._progress = self._progress.committed(moment, version, read_back=outage is None)
            self._digests, self._waited = digests, 0.0
            self._monitor.wake()
        if outage is None:
            if was_away and self._ranks.rank == 0:
                print(f"unstick: publishing has resumed at step {moment.step}", file=sys.stderr)
        elif version is not None or not was_away:
            what = "published" if version is None else "loaded from the sidecar"
            _warn(
                f"step {moment.step} was not {what}: {outage.reason}. Training goes on with the "
                "same bits, rounded in this process, until the sidecars are back"
            )

    def _all_within(self, ahead: int) -> bool:
        return not self._shared_wait_status(0, ahead, math.inf, False).awaited

    def _await(self, count: int, ahead: int, timeout: float, *, patient: bool) -> list[str]:
        """Returns who did not come in time. Only if `patient` does it wait out an outage."""
        start = hurry_at = time.monotonic()
        deadline = start + timeout
        last_behind: Sequence[str] = ()
        told_at = None
        while True:
            wait = self._shared_wait_status(count, ahead, deadline, patient)
            if wait.weights_lost and not patient:
                return []
            last_behind = wait.laggards or last_behind
            if wait.lacking and self._ranks.rank == 0 and time.monotonic() >= hurry_at:
                self._channel.hurry_engines(wait.lacking)
                hurry_at = time.monotonic() + _HURRY_SECONDS
            if not wait.awaited or wait.too_late:
                if last_behind and not wait.weights_lost:
                    self._note_wait(time.monotonic() - start, last_behind)
                elif told_at is not None and not wait.weights_lost:
                    self._tell_wait(0, [])
                return wait.awaited
            now = time.monotonic()
            if not wait.weights_lost and now >= (told_at or start) + _TELL_SECONDS:
                self._tell_wait(now - start, wait.awaited, ongoing=True)
                told_at = now
            if wait.weights_lost:
                self.publish()
                start = time.monotonic()  # An outage is no engine's doing.
            time.sleep(_POLL_SECONDS)

    def _note_wait(self, seconds: float, laggards: Sequence[str]) -> None:
        self._waited += seconds
        self._tell_wait(self._waited, laggards)

    def _tell_wait(self, seconds: float, whom: Sequence[str], *, ongoing: bool = False) -> None:
        if self._ranks.rank == 0 and self._progress.version is not None:
            self._channel.report_wait(self._progress.version, seconds, some(whom), ongoing=ongoing)

    def _shared_wait_status(
        self, count: int, ahead: int, deadline: float, patient: bool
    ) -> _WaitStatus:
        return _WaitStatus(
            *self._ranks.from_first(lambda: self._wait_status(count, ahead, deadline, patient))
        )

    def _wait_status(self, count: int, ahead: int, deadline: float, patient: bool) -> _WaitStatus:
        too_late = time.monotonic() >= deadline
        status = None
        if not self._in_outage():
            with contextlib.suppress(*NO_ANSWER):
                status = self._channel.status()
        if not (
            status
            and status.current
            and status.current.weights_held
            and self._progress.version
            and status.current.ledger_id == self._progress.version.ledger_id
        ):
            return _WaitStatus([f"the sidecars at {self.address}"], True, too_late)
        self._channel.check_not_replaced(status)  # Or another job's versions would end the wait.
        # An engine that has loaded nothing yet is behind by any measure, if it is asked for.
        needed = max(self._progress.version - ahead, int(patient))
        behind = engines.laggards(status, needed, count)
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
        return _WaitStatus(awaited, False, too_late, [one.who for one in behind], lacking)


def _warn(message: str) -> None:
    warnings.warn(message, errors.UnstickWarning, stacklevel=2)
