"""How a trainer's forward weights stand to the last version. It does no I/O.

event         forward weights     duty
publishing    being written       PUBLISH, unless it is RETRY
committed     of that moment      NONE
missed        being written       RETRY
rounded       of that moment      as it was
loaded        as they were        PUBLISH, unless it is RETRY
recognized    the version's       NONE, unless it is RETRY
"""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

from unstick.records import Version


class Moment(NamedTuple):
    """What the weights of a forward pass are a function of."""

    step: int
    masters: object
    """Changes when they do, and when their memory does."""
    unrounded: object
    """Changes with the values of what travels as it is, such as buffers."""

    def rounds_as(self, other: "Moment | None") -> bool:
        return other is not None and (self.step, self.masters) == (other.step, other.masters)


class Duty(enum.Enum):
    NONE = enum.auto()
    PUBLISH = enum.auto()
    """Nothing has been published since the masters were loaded, or a step was refused."""
    RETRY = enum.auto()
    """The last step that was due found the sidecars away."""


@dataclass(frozen=True)
class Progress:
    forward: Moment | None = None
    """What the forward weights were made from. None while they are being written."""
    version: Version | None = None
    source: Moment | None = None
    """What `version` was made from."""
    duty: Duty = Duty.PUBLISH

    @property
    def in_outage(self) -> bool:
        return self.duty is Duty.RETRY

    @property
    def has_drifted(self) -> bool:
        """Whether the version's own step now has other weights than the version."""
        now, then = self.forward, self.source
        return now is not None and then is not None and now.step == then.step and now != then

    @property
    def owes_a_version(self) -> bool:
        return self.duty is not Duty.NONE or self.has_drifted

    def version_at(self, moment: Moment | None) -> Version | None:
        return self.version if moment is not None and moment == self.source else None

    def publishing(self) -> "Progress":
        return replace(self.loaded(), forward=None)

    def committed(self, moment: Moment, version: Version, *, read_back: bool) -> "Progress":
        return Progress(moment if read_back else None, version, moment, Duty.NONE)

    def missed(self) -> "Progress":
        return replace(self, forward=None, duty=Duty.RETRY)

    def rounded(self, moment: Moment | None) -> "Progress":
        return replace(self, forward=moment)

    def loaded(self) -> "Progress":
        return self if self.in_outage else replace(self, duty=Duty.PUBLISH)

    def may_recognize(self) -> bool:
        """Whether it takes only the same rounded bits for the forward weights to be the version."""
        now, then = self.forward, self.source
        return (
            now is not None
            and then is not None
            and (now.step, now.unrounded) == (then.step, then.unrounded)
        )

    def recognized(self) -> "Progress":
        return replace(self, source=self.forward, duty=self.duty if self.in_outage else Duty.NONE)
