"""A Ray job for test_ray.py, which sends it Python statements and reads a line for each."""

import json
import runpy
import sys

import ray

import unstick
from support.containers import DEPLOY
from unstick.integrations.ray import Sidecars

ray.init(address=f"{sys.argv[1]}:6379", _node_ip_address=sys.argv[1], log_to_driver=False)
names = {"Sidecars": Sidecars, "unstick": unstick, "ray": ray}
names["example"] = runpy.run_path(str(DEPLOY / "ray/example.py"))["sync"]
for line in sys.stdin:
    try:
        exec(line, names)
        answer = names.pop("answer", None)
    except unstick.UnstickError as error:
        answer = f"{type(error).__name__}: {error}"
    print(f"answer: {json.dumps(answer)}", flush=True)
