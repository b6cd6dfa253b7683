"""Unstick beside other ways to get fp32 masters into other processes as bf16."""

import sys
from pathlib import Path

# The scripts beside this package, and so mypy, know the harness as a top-level module.
sys.path.append(str(Path(__file__).parents[1]))
