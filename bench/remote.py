"""An object in a process of its own, on any host of a benchmark."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


class Remote:
    """Calls are answered in order. The first answer is that of the object's construction."""

    def __init__(
        self, python: Sequence[str], factory: Callable[..., object], *args: object
    ) -> None:
        pipe = subprocess.PIPE
        # Idle threads of a numerics library would take the cores from what is timed.
        variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [*python, __file__], stdin=pipe, stdout=pipe, env=variables
        )
        self._send((factory, args))

    def begin(self, method: str, *args: object) -> None:
        self._send((method, args))

    def result(self) -> Any:  # noqa: ANN401
        assert self._process.stdout is not None
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError("a process of the benchmark failed, as printed above") from None

    def close(self) -> None:
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send(self, message: object) -> None:
        assert self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


def results(remotes: Sequence[Remote]) -> list[Any]:
    return [remote.result() for remote in remotes]


def together(remotes: Sequence[Remote], method: str, *args: object) -> list[Any]:
    for remote in remotes:
        remote.begin(method, *args)
    return results(remotes)


def _serve() -> None:
    # Whatever a library prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    factory, args = pickle.load(sys.stdin.buffer)
    with contextlib.closing(factory(*args)) as target:
        answer = None
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            try:
                method, args = pickle.load(sys.stdin.buffer)
            except EOFError:
                return
            answer = getattr(target, method)(*args)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # For the classes of `python -m bench.NAME`.
    _serve()
