"""The simulated loss of power, on a program that syncs only some of what it writes."""

import os
import random
import subprocess
import sys

from faults import power
from faults.world import FAULT_POINTS

PROGRAM = """
import os

def write(name, text, *, synced):
    with open(name, "a") as file:
        file.write(text)
        file.flush()
        if synced:
            os.fsync(file.fileno())

write("safe", "whole", synced=True)
write("log", "old", synced=True)
write("log", " and new", synced=False)
write("unsynced", "text", synced=False)
os.fsync(os.open(".", os.O_RDONLY))
write("unlisted", "text", synced=True)
"""


def test_only_what_was_synced_is_sure_to_last(tmp_path):
    disk, synced = tmp_path / "disk", power.Synced(tmp_path / "synced")
    disk.mkdir()
    hooks = {"LD_PRELOAD": str(FAULT_POINTS), "SYNCED_FILES": str(synced.path)}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=disk, env=os.environ | hooks, check=True)
    synced.forget_what_has_gone([disk])
    outcomes = [synced.survivors(disk, random.Random(seed)) for seed in range(50)]
    assert {name: {one.get(name) for one in outcomes} for name in power.contents(disk)} == {
        "safe": {b"whole"},
        "log": {b"old", b"old and new"},
        "unsynced": {b"", b"text"},
        "unlisted": {None, b"text"},
    }
    synced.put(disk, outcomes[0])
    assert all(synced.survivors(disk, random.Random(seed)) == outcomes[0] for seed in range(9))
