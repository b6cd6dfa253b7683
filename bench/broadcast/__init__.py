"""One version to many hosts over slow links, beside Gloo's broadcast."""

import sys
from pathlib import Path

# The scripts beside this package, and so mypy, know the harness as a top-level module.
sys.path.append(str(Path(__file__).parents[1]))
