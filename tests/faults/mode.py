"""The ways in which the job's servers can be set up."""

from dataclasses import dataclass

from faults.limits import Demands


@dataclass(frozen=True)
class Mode:
    name: str
    soak: Demands
    coordinator_inside: bool = False
    """Then sidecar-a is also the coordinator, and host a is also the head."""
    on_double: bool = False
    attached: bool = False
    """Then it is the job of faults/attached."""

    def process(self, who):
        return "sidecar-a" if self.coordinator_inside and who == "coordinator" else who

    def host(self, name):
        return "a" if self.coordinator_inside and name == "head" else name


# Two run at once, and the first takes about as long as the others in a row.
MODES = {
    mode.name: mode
    for mode in (
        Mode("cpu", Demands(500, 5500)),
        Mode("double", Demands(200, 1500), on_double=True),
        Mode("cpu-inside", Demands(150, 1500), coordinator_inside=True),
        Mode("double-inside", Demands(150, 1500), coordinator_inside=True, on_double=True),
        Mode("attached", Demands(100, 200), attached=True),
    )
}
