import os
from pathlib import Path

# Each folder needs its framework's environment: see tools/test-frameworks.
collect_ignore = [
    folder.name
    for folder in Path(__file__).parent.iterdir()
    if folder.is_dir() and folder.name != os.environ.get("UNSTICK_TEST_FRAMEWORK")
]
