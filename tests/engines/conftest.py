import os
from pathlib import Path

# Each folder needs its engine's environment and a private network: see tools/test-engines.
_ENGINE = os.environ.get("UNSTICK_TEST_ENGINE")
_HERE = {"trl", "vllm"} if _ENGINE == "trl" else {_ENGINE}
collect_ignore = [
    folder.name
    for folder in Path(__file__).parent.iterdir()
    if folder.is_dir() and folder.name not in _HERE
]
