"""What a history must show, and the bounds that it must keep. Times are in seconds."""

from dataclasses import dataclass

from faults import workload

# A call is a few waits in a row, and one more try on a new connection.
LONGEST_CALL = 15
# One deadline, and what a step or an update may take on a busy machine.
LONGEST_DELAY = workload.TIMEOUT + 3
LONGEST_RECOVERY = 60

MOST_LINKS = 3
DESCRIPTORS_OF_A_LINK = 3  # In its sidecar.
# The least allocation. On the double it is resident memory, and a file beside its handle.
GPU_BUFFER = {"memory": 2 << 20, "heap": 0, "descriptors": 2}
# Of a holder's own shards. Each of those that load may lease an old version besides.
BUFFERS_AT_REST = 3
MOST_BUFFERS = BUFFERS_AT_REST + len(workload.SIDECAR_OF)
# Of one subscriber's slices. Those of its last connection stay until their rounds are over.
COPIES_AT_REST = 3
MOST_COPIES = 2 * COPIES_AT_REST
VISITORS = 12 << 10  # The bytes of a few passing runs.

# From the first half of a long life to its last quarter, by the medians.
GROWTH = {"memory": 2 << 20, "heap": 2 << 20, "descriptors": 4}


@dataclass(frozen=True)
class Demands:
    faults: int
    versions: int

    @property
    def all_relay_faults(self):
        return self.faults >= 50

    @property
    def thorough(self):
        """Then it must have every kind and point, long faults, and long lives."""
        return self.faults >= 300

    @property
    def long_life(self):
        """In versions. A shorter one is mostly warming up."""
        return max(self.versions // 10, 500)
