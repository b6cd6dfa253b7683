"""The ranks' connections to their sidecars: commits that all ranks see alike, through outages."""

import concurrent.futures
import contextlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from unstick import _fp8, _native, errors
from unstick._shards import Shards
from unstick.client import Client
from unstick.publisher import Publisher
from unstick.records import RunStatus, Version
from unstick.shard import Shard, Tensors
from unstick.subscriber import Subscriber
from unstick.trainer.background import in_background
from unstick.trainer.options import Options
from unstick.trainer.pieces import Rounding
from unstick.trainer.ranks import Ranks

SUBSCRIBER = "trainer"

# Each attempt during an outage holds training up for this long.
_RECONNECT_SECONDS = 1.0
_ROUND_SECONDS = 0.5
_REFUSALS = (errors.RefusedError, errors.ExhaustedError)
# A question to the sidecars that fails like this must not end training.
NO_ANSWER = (
    errors.UnavailableError,
    errors.DeadlineError,
    errors.NotFoundError,
    errors.DeniedError,
)


class CutShortError(errors.UnstickError):
    """This rank gave up a step because another had failed."""


@dataclass(frozen=True)
class Outage:
    reason: str


def verdict_on(failures: Mapping[int, errors.UnstickError]) -> errors.UnstickError | Outage:
    """The error that all ranks must raise, or else an outage, which training outlives.

    Ranks whose sidecar is well hear of another's death as a refusal, so that alone proves nothing.
    """
    causes = [error for error in failures.values() if not isinstance(error, CutShortError)]
    for error in causes:
        if isinstance(error, errors.ShutOutError):
            return error
    faults = [error for error in causes if not isinstance(error, _REFUSALS)]
    return Outage(str(faults[0])) if faults else causes[0]


def digests_of(tensors: Tensors) -> bytes:
    return _native.digests(Shards(tensors, writable=False)) if tensors else b""


class Channel:
    def __init__(
        self,
        ranks: Ranks,
        address: str,
        options: Options,
        rounding: Rounding,
        keep: Sequence[str],
        ties: Sequence[Sequence[str]],
        masters: Tensors | None = None,
    ) -> None:
        self.address = address
        self._ranks, self._options, self._rounding = ranks, options, rounding
        self.keep, self._ties = keep, ties
        self._name = ranks.from_first(lambda: uuid.uuid4().hex)
        self._launches = 0
        self._afresh = options.afresh
        self._epoch: int | None = None
        self._epoch_is_current = False
        self._unanswered: set[int] = set()
        self._client: Client | None = None
        self._publisher: Publisher | None = None
        self._subscriber: Subscriber | None = None
        try:
            with ranks.together():
                self._connect(patience=3.0, expect=masters)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for endpoint in (self._publisher, self._subscriber, self._client):
            if endpoint is not None:
                endpoint.close()
        self._publisher = self._subscriber = self._client = None

    @property
    def reads_in_place(self) -> bool:
        """Whether this rank's sidecar could."""
        return self._publisher is not None and self._publisher._shares_a_cpu

    def status(self) -> RunStatus:
        return self._control().status()

    def doubt_about_engines(self, version: int, timeout: float) -> str | None:
        """Has the registered engines looked at afresh. None if those awake serve `version`."""
        try:
            self._control().wait_for_engines(version, timeout=timeout)
        except NO_ANSWER as error:
            return str(error)
        return None

    def hurry_engines(self, version: int) -> None:
        """Keeps their `serve_share` from holding `version` back. It does not wait."""
        self.doubt_about_engines(version, 0)

    def report_wait(
        self, version: Version, seconds: float, waited_for: str, *, ongoing: bool = False
    ) -> None:
        with contextlib.suppress(errors.UnstickError):  # It is only a statistic.
            self._control()._report_wait(version, seconds, waited_for, ongoing)

    def lend_gpu(self, gpu: int | None, *, back: bool = False) -> str | None:
        """Has that GPU's sidecar hand its memory over, or take it back. Returns why it did not."""
        try:
            client = self._control()
            (client.reclaim_device if back else client.release_device)(gpu)
        except errors.UnstickError as error:
            return str(error)
        return None

    def _control(self) -> Client:
        if self._client is None:
            self._client = Client(
                self.address,
                run=self._options.run,
                connect_timeout=_RECONNECT_SECONDS,
                credentials=self._options.credentials,
            )
        return self._client

    def commit(self, masters: Tensors, step: int) -> Version | Outage:
        """Collective. All ranks return the same, or raise the same."""
        for _ in range(2):
            if self._publisher is None and (failures := self._reconnect()):
                break
            self._unanswered.add(step)
            outcome = self._publish(self._publisher, masters, step)
            if isinstance(outcome, Version):
                self._note_commit()
                return outcome
            failures = outcome
            if any(isinstance(error, errors.ShutOutError) for error in failures.values()):
                break
            refused = [error for error in failures.values() if isinstance(error, _REFUSALS)]
            if len(refused) < self._ranks.size:
                self.close()
        verdict = verdict_on(failures)
        if isinstance(verdict, Outage):
            return verdict
        raise verdict

    def load(self, forward: Mapping[str, Sequence[Shard]], version: Version) -> bytes | Outage:
        """Returns what `digests_of(forward)` would."""
        assert self._subscriber is not None
        if not forward:
            return b""
        targets, narrow = dict(forward), []
        for name in forward.keys() & self._rounding.exponents.keys():
            values = [cast("torch.Tensor", shard.data) for shard in forward[name]]
            narrow += [(one, self._rounding.exponents[name]) for one in values]
            targets[name] = [
                replace(shard, data=_fp8.bytes_within(one))
                for shard, one in zip(forward[name], values, strict=True)
            ]
        self._subscriber._keeps_what_it_loads = not narrow
        try:
            self._subscriber.load_into(targets, version=version)
        except errors.RefusedError:
            raise
        except errors.UnstickError as error:
            return Outage(str(error))
        if not narrow:
            return self._subscriber._read_back
        _fp8.widen(narrow)
        return digests_of(forward)

    def _connect(self, patience: float, expect: Tensors | None = None) -> None:
        """Joins as a new launch, since after a failure ranks may differ on where they stand."""
        ranks, options = self._ranks, self._options
        self._epoch_is_current = False
        self._publisher = Publisher(
            self.address,
            run=options.run,
            **vars(self._rounding),
            quantize=[_fp8.NO_OTHERS] if self._rounding.exponents else None,
            keep=self.keep,
            ties=self._ties,
            rank=ranks.rank,
            world_size=ranks.size,
            files=options.files if ranks.rank == 0 else None,
            layout=options.layout if ranks.rank == 0 else None,
            afresh=self._afresh,
            launch=f"{self._name}-{self._launches}",
            timeout=options.timeout,
            credentials=options.credentials,
            connect_timeout=patience,
            expect=expect,
        )
        self._subscriber = self.subscriber(SUBSCRIBER, patience)

    def subscriber(self, name: str, patience: float, *, alone: bool = False) -> Subscriber:
        return Subscriber(
            self.address,
            run=self._options.run,
            name=name,
            rank=0 if alone else self._ranks.rank,
            world_size=1 if alone else self._ranks.size,
            timeout=self._options.timeout,
            credentials=self._options.credentials,
            connect_timeout=patience,
        )

    def _reconnect(self) -> dict[int, errors.UnstickError]:
        self._launches += 1
        problem = None
        try:
            if self._ranks.rank == 0:
                self._check_still_ours()
            self._connect(_RECONNECT_SECONDS)
        except errors.UnstickError as error:
            problem = error
        if failures := self._ranks.failures(problem):
            self.close()
        return failures

    def _check_still_ours(self) -> None:
        """A new launch would take the run back from a trainer that has replaced this one."""
        if self._epoch is None:
            return
        try:
            status = self.status()
        except errors.NotFoundError:
            return
        self.check_not_replaced(status)

    def check_not_replaced(self, status: RunStatus) -> None:
        # A commit of ours may have gone through just before the connection broke.
        if (
            self._epoch is not None
            and status.epoch > self._epoch
            and status.current
            and status.current.step not in self._unanswered
        ):
            raise errors.ShutOutError(
                f"this trainer is shut out: a newer launch has taken over run {status.name!r}"
            )

    def _note_commit(self) -> None:
        self._afresh = False
        self._unanswered.clear()
        if self._ranks.rank == 0 and not self._epoch_is_current:
            # Not the version's epoch, which is an earlier launch's if the bits were the same.
            try:
                self._epoch, self._epoch_is_current = self.status().epoch, True
            except errors.UnstickError:
                self._epoch = None

    def _publish(
        self, publisher: Publisher | None, masters: Tensors, step: int
    ) -> Version | dict[int, errors.UnstickError]:
        """Ranks compare notes meanwhile, so that none waits a timeout for one that has failed."""
        assert publisher is not None
        call = in_background(lambda: publisher.publish(masters, step))
        rounds_since_failure = 0
        try:
            while rounds_since_failure < 3:
                done = bool(concurrent.futures.wait([call], _ROUND_SECONDS).done)
                running, failed = self._ranks.any(not done, done and call.exception() is not None)
                if not running:
                    break
                rounds_since_failure += failed
        finally:
            if cut_short := not call.done():
                publisher.close()
        problem = CutShortError() if cut_short else call.exception()
        return self._ranks.failures(problem) or call.result()
