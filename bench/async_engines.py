"""A fast trainer and slow engines: whether Unstick's pacing lets all of them get on."""

import argparse
import sys
from pathlib import Path

import unstick
from harness import EXECUTABLE, positive, verdict
from hosts import Hosts, skip_without_namespaces
from remote import results, together
from seeded_trainer import SeededTrainer, Shapes
from stand_in_engine import StandInEngine

MOST_IN_PUBLISH = 0.15
LEAST_SERVING = 0.5
LEAST_LOADS = 2
SHAPES: Shapes = dict.fromkeys("abcdefgh", (512, 512))


def measure(hosts: Hosts, arguments: argparse.Namespace, *, apart: bool) -> bool:
    """Whether it met its targets."""
    host = hosts.add()
    address = hosts.sidecar(host, leads=True)
    client = hosts.enter_context(unstick.Client(address))
    trainer = hosts.start(host, SeededTrainer, address, SHAPES)
    engines, sidecars = [], {}
    for n, seconds in enumerate(arguments.loads):
        if apart:
            host = hosts.add()
            address = hosts.sidecar(host)
        name = f"engine-{n}"
        sidecars[name] = address
        engines.append(hosts.start(host, StandInEngine, host.ip, address, name, SHAPES, seconds))
    results([trainer, *engines])
    together([trainer], "publish", 0)
    for (name, address), url in zip(sidecars.items(), together(engines, "url"), strict=True):
        client.add_engine(url, name=name, sidecar=address)
    before = {engine.name: engine.loads for engine in client.wait_for_engines()}

    trainer.begin("train", 1, arguments.step, arguments.seconds)
    shares = together(engines, "watch", arguments.seconds)
    loads = {engine.name: engine.loads - before[engine.name] for engine in client.engines()}
    versions, publishing = trainer.result()
    for name in sidecars:
        client.remove_engine(name)  # Lets a load end before its server goes.

    met = [publishing < MOST_IN_PUBLISH]
    print(
        f"  the trainer: {versions} versions, {publishing:.1%} of its time in publish "
        f"(under {MOST_IN_PUBLISH:.0%}, {verdict(met[0])})"
    )
    for name, seconds, share in zip(sidecars, arguments.loads, shares, strict=True):
        met += [share > LEAST_SERVING, loads[name] >= LEAST_LOADS]
        print(
            f"  loading in {seconds:g} s: serves {share:.1%} of the time "
            f"(over {LEAST_SERVING:.0%}, {verdict(met[-2])}), "
            f"finished {loads[name]} loads (at least {LEAST_LOADS}, {verdict(met[-1])})"
        )
    return all(met)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--step", type=float, default=0.1, help="the seconds of a training step")
    add("--loads", nargs="+", type=float, default=[2, 3, 5], help="the seconds of each engine's")
    add("--seconds", type=positive, default=50, help="for which each layout is watched")
    add("--executable", type=Path, default=EXECUTABLE, help="the sidecars'")
    arguments = parser.parse_args()
    skip_without_namespaces("async_engines")
    print(
        f"Steps of {arguments.step:g} s, for {arguments.seconds} s. The engines are stand-ins that "
        "sleep between real\nload_part calls, so these figures are of Unstick's pacing alone."
    )
    missed = False
    for title, apart in [("All on one sidecar", False), ("Each engine on its own host", True)]:
        print(f"{title}:", flush=True)
        with Hosts(arguments.executable) as hosts:
            missed |= not measure(hosts, arguments, apart=apart)
    return missed


if __name__ == "__main__":
    sys.exit(main())
