"""Python programs that were written against release dfd0c79 run unchanged."""

import ast
import os
import subprocess
import sys

from support.public_api import public_api
from support.sidecar import ROOT

RELEASE = ROOT / "tests/data/release-dfd0c79"


def test_the_released_readmes_example(sidecar):
    command = [sys.executable, RELEASE / "readme_example.py"]
    environment = os.environ | {"UNSTICK_ADDRESS": sidecar.address}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    engine, current = sidecar.subscriber("engine-0"), sidecar.run_status()["current"]
    assert (engine["held"], engine["verification"]) == (current["version"], "read-back")
    assert current["step"] == 1


def parse(signature):
    """The positional parameters in order, each parameter's default, and which stars it has."""
    parameters = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [one.arg for one in parameters.posonlyargs + parameters.args]
    defaults = dict.fromkeys(positional)
    defaults.update(zip(reversed(positional), reversed(parameters.defaults), strict=False))
    defaults.update(
        zip((one.arg for one in parameters.kwonlyargs), parameters.kw_defaults, strict=True)
    )
    stars = {star for star in ("vararg", "kwarg") if getattr(parameters, star)}
    return positional, {name: one and ast.unparse(one) for name, one in defaults.items()}, stars


def takes_every_call(now, then):
    if not now or not then:
        return now == then
    (positional, defaults, stars), (old_positional, old_defaults, old_stars) = map(
        parse, (now, then)
    )
    return (
        positional[: len(old_positional)] == old_positional
        and stars >= old_stars
        and all(
            name in defaults and one in (None, defaults[name]) for name, one in old_defaults.items()
        )
        and all(defaults[name] is not None for name in defaults.keys() - old_defaults.keys())
    )


def test_every_released_name_and_parameter_is_still_there():
    api, broken = public_api(ROOT / "clients/python"), []
    for line in (RELEASE / "python-api.txt").read_text().splitlines():
        name = line.partition("(")[0]
        if name not in api or not takes_every_call(api[name], line.removeprefix(name)):
            broken.append(line)
    assert broken == []


def test_the_comparison_tells_a_break_from_an_addition():
    then = "(a, b=1, *, c=2, **more)"
    assert takes_every_call("(a=0, b=1, c=2, *, d=3, **others)", then)
    for now in [
        "",
        "(b, a=1, *, c=2, **more)",
        "(a, *, b=1, c=2, **more)",
        "(a, b, *, c=2, **more)",
        "(a, b=1, *, c=3, **more)",
        "(a, b=1, **more)",
        "(a, b=1, *, c=2, d, **more)",
        "(a, b=1, *, c=2)",
    ]:
        assert not takes_every_call(now, then), now
