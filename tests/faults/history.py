"""The record of a run: a line of JSON for each event, with `t`, `kind` and `who`.

call       `pid` begins `op`: a "load", or a "publish" of `launch` and `step`
return     it has ended, with `version` or `error`, and its tensors then had these `bits`
read_back  a subscriber acknowledges `version`, `seconds` after it was offered
serve      an engine would now answer a request, with these `bits` and this `label`
record     the ledger had `version`, `step` and `digest`; `final` is the reading at the end
shown      the status gave `name` as holding `version`, verified by read-back
memory     the status gave sidecar `name` this many `bytes` of weights, perhaps when `rested`
links      the sidecar `who` had this `count` of link processes
probe      around an outage, the record said `held`, and a load gave `bits` or none
rolled_back  a passing `run` has gone back to its step 1, and a load then gave these `bits`
deleted    that `run` has been deleted
listed     since `began`, these `runs` had versions in the ledger, or else `on_disk`
forward    an attached rank computed `step` with these `bits`, as the version with `digest` or none
fault      `action` hit `who` from `began` until now, perhaps `at` a point that was reached
           `by` a process, which may have been `held` there
full       the disk `who` was full from `began` until now
scribble   a subscriber has damaged its own tensors
stuck      the harness gave up a wait
healed     all the faults of a round are over
frozen     `pid` was stopped from `began` until now; with no pid, the harness itself was
exit       `pid` has ended with `code`, `expected` or not
sample     `pid` had this `memory`, this `heap`, and so many `descriptors` and `links`, at `version`
end        the harness has finished
"""

import contextlib
import fcntl
import json
import os
import select
import time


class History:
    """All processes write to one pipe, where a kill cannot tear a line."""

    def __init__(self, path):
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._source, self._sink = os.pipe()
        fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, 1 << 20)
        os.set_blocking(self._source, False)
        self._owner = os.getpid()
        self._rest = b""

    def note(self, kind, who="", **fields):
        event = {"t": time.monotonic(), "kind": kind, "who": who} | fields
        line = json.dumps(event).encode() + b"\n"
        assert len(line) <= select.PIPE_BUF
        if os.getpid() == self._owner:  # It must not wait for itself.
            self._file.write(line)
        else:
            os.write(self._sink, line)

    def collect(self):
        """Stores and returns what the other processes have noted since the last time."""
        with contextlib.suppress(BlockingIOError):
            self._rest += os.read(self._source, 1 << 20)
        whole = self._rest.rfind(b"\n") + 1
        lines, self._rest = self._rest[:whole], self._rest[whole:]
        self._file.write(lines)
        return [json.loads(line) for line in lines.splitlines()]


def read(path):
    with open(path) as file:
        return sorted(map(json.loads, file), key=lambda event: event["t"])
