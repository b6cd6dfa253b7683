"""A stand-in for a slow engine: the tests' scripted server, which sleeps after each part.

The coordinator drives it as it would vLLM, and each part is a real `load_part`.
"""

import time
from typing import Any

import unstick
from harness import support
from seeded_trainer import Shapes


class _SlowSubscriber(unstick.Subscriber):
    seconds_a_part = 0.0

    def load_part(self, *args: Any, **kwargs: Any) -> unstick.Version:  # noqa: ANN401
        version = super().load_part(*args, **kwargs)
        time.sleep(self.seconds_a_part)
        return version


class StandInEngine:
    """`shapes` must have names of one letter, as the scripted server's do."""

    def __init__(self, ip: str, address: str, name: str, shapes: Shapes, seconds: float) -> None:
        scripted = support("scripted_engine")
        scripted.SHAPES.clear()
        scripted.SHAPES.update(shapes)
        self._server = scripted.ScriptedEngine(names=tuple(shapes), address=(ip, 0))
        subscriber = self._server.ranks[0].subscriber = _SlowSubscriber(address, name=name)
        subscriber.seconds_a_part = seconds / len(shapes)

    def url(self) -> str:
        return str(self._server.url)

    def watch(self, seconds: float) -> float:
        """The share of the next `seconds` for which it is not paused."""
        start = now = time.monotonic()
        serving = 0.0
        while now - start < seconds:
            time.sleep(0.01)
            before, now = now, time.monotonic()
            serving += 0 if self._server.paused else now - before
        return serving / (now - start)

    def close(self) -> None:
        self._server.stop()
