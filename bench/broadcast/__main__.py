"""Times one version on its way to many hosts, counts its bytes, and fails on a missed target."""

import argparse
import sys
from pathlib import Path

from harness import EXECUTABLE, MIB, positive, verdict
from hosts import Hosts, skip_without_namespaces

from . import with_gloo, with_unstick
from .bits import Reference, WrongResultError
from .figures import summary
from .model import bytes_of, shapes_of
from .rows import MOST_TAKEN_IN, ROWS

_LEGEND = """\
Time is in models at link rate, 'sent' is what all trainers sent in models, and 'taken in' is the
most that a host received over what its engines need. Targets are in brackets.
"""
_LINE = "{:34}{:>22}{:>22}{:>21}{:>13}{:>6}{:>10}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.broadcast", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--mebibytes", type=positive, default=96, help="of the model in bf16")
    add("--megabits", type=positive, default=200, help="of each link, each second and each way")
    add("--repeats", type=positive, default=3, help="timed versions in each row")
    add("--gloo-repeats", type=int, default=1, help="0 leaves Gloo out")
    add("--executable", type=Path, default=EXECUTABLE, help="the sidecars'")
    return parser.parse_args()


def main() -> bool:
    arguments = _arguments()
    skip_without_namespaces("broadcast")
    reference = Reference(shapes_of(arguments.mebibytes))
    size = bytes_of(reference.shapes)
    unit = 8 * size / (arguments.megabits * 1e6)
    print(
        f"{size / MIB:.1f} MiB of bf16 in {len(reference.shapes)} tensors, which take {unit:.2f} s "
        f"at {arguments.megabits} Mbit/s.\n{_LEGEND}"
    )
    titles = "trainer hosts to engine hosts", "time", "sent", "taken in"
    print(_LINE.format(*titles, "Gloo: time", "sent", "taken in"), flush=True)
    missed = False
    for row in (ROWS[name] for name in arguments.rows):
        with Hosts(arguments.executable, arguments.megabits) as hosts:
            ours = summary(with_unstick.measure(hosts, row, reference, arguments.repeats))
        cells = []
        for value, most in [
            (ours.seconds / unit, row.most_time),
            (ours.sent / size, row.most_sent),
            (ours.taken_in, MOST_TAKEN_IN),
        ]:
            cells.append(f"{value:.3f} ({most:g}, {verdict(value <= most)})")
            missed |= value > most
        beside = ["", "", ""]
        if row.gloo and arguments.gloo_repeats > 0:
            with Hosts(arguments.executable, arguments.megabits) as hosts:
                gloo = summary(with_gloo.measure(hosts, row, size, arguments.gloo_repeats))
            beside = [
                f"{one:.2f}" for one in (gloo.seconds / unit, gloo.sent / size, gloo.taken_in)
            ]
        print(_LINE.format(row.title, *cells, *beside).rstrip(), flush=True)
    return missed


try:
    sys.exit(main())
except WrongResultError as error:
    sys.exit(f"broadcast: {error}")
