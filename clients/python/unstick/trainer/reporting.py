"""The statistics that a trainer reports and reads, whether it is attached or only observed."""

import abc
import warnings
from typing import TYPE_CHECKING

from unstick import _checks, errors
from unstick._mismatch import PerToken, Report, RolloutVersion
from unstick.client import Client
from unstick.records import Version
from unstick.stats import Alarm, Figures
from unstick.trainer.monitor import Monitor

if TYPE_CHECKING:
    from typing_extensions import Self


class Reporting(abc.ABC):
    _KIND = "bridge"
    _monitor: Monitor
    _closed = False

    @property
    @abc.abstractmethod
    def version(self) -> Version | None:
        """The last version that this trainer published, once any that is under way has ended."""

    @property
    @abc.abstractmethod
    def forward_version(self) -> Version | None:
        """The version that the forward weights are. None at a step that was not published."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _version_of_last_pass(self) -> Version | None: ...

    @abc.abstractmethod
    def _last_version(self) -> Version | None:
        """Without waiting for one that is under way."""

    @abc.abstractmethod
    def _in_outage(self) -> bool: ...

    @property
    def closed(self) -> bool:
        return self._closed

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
        elif (last := self._last_version()) is not None:
            report.forget_versions()
            version = last
        else:
            if not self._in_outage():
                message = (
                    "a mismatch report was dropped, since this trainer has published no version"
                )
                warnings.warn(message, errors.UnstickWarning, stacklevel=2)
            return False

        def send(client: Client) -> bool:
            client._send_report(report, version)
            return True

        return not self._in_outage() and bool(self._monitor.ask(send))

    def stats(self, *, prefix: str = "", histograms: bool = False) -> Figures:
        """As `Client.stats`, from any ranks. Empty before the first version, and in an outage."""
        if not self._can_ask():
            return {}
        return self._monitor.ask(lambda c: c.stats(prefix=prefix, histograms=histograms)) or {}

    def alarms(self) -> list[Alarm]:
        """As `Client.alarms`, from any ranks. Empty before the first version, and in an outage."""
        return (self._can_ask() and self._monitor.ask(Client.alarms)) or []

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise errors.UnstickError(f"this {self._KIND} is closed")

    def _can_ask(self) -> bool:
        self._check_open()
        return self.version is not None and not self._in_outage()
