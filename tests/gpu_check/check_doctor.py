"""What a user's first command says of this machine."""

import json
import subprocess

from support.sidecar import EXECUTABLE


def test_the_machine_is_ready(gpu, record_property):
    result = subprocess.run([EXECUTABLE, "doctor", "--gpu", "--json"], stdout=subprocess.PIPE)
    print(result.stdout.decode())
    report = json.loads(result.stdout)
    for one in report["checks"]:
        if one["gpu"] in (None, str(gpu)) or one["verdict"] == "failed":
            record_property(one["check"], f"{one['check']}: {one['verdict']}, {one['seen']}")
    assert report["ready"]
