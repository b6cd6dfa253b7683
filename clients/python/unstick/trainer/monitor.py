"""A rank's own link for statistics, which must never stop training, nor slow it much."""

import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from unstick import errors
from unstick.client import Client
from unstick.credentials import Credentials

T = TypeVar("T")

_CONNECT_SECONDS = 1.0
# After a failure it rests this many times as long as that took.
_REST = 10


class Monitor:
    def __init__(self, address: str, run: str, credentials: Credentials | None) -> None:
        self._address, self._run, self._credentials = address, run, credentials
        self._client: Client | None = None
        self._failing = False
        self._resting_until = 0.0

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def ask(self, call: Callable[[Client], T]) -> T | None:
        """None if it failed. The first of a series of failures earns a warning."""
        if (start := time.monotonic()) < self._resting_until:
            return None
        try:
            if self._client is None:
                self._client = Client(
                    self._address,
                    run=self._run,
                    connect_timeout=_CONNECT_SECONDS,
                    credentials=self._credentials,
                )
            answer = call(self._client)
        except errors.RefusedError:
            raise
        except errors.UnstickError as error:
            now = time.monotonic()
            self._resting_until = now + _REST * (now - start)
            self.close()
            was_failing, self._failing = self._failing, True
            if not was_failing:
                message = f"training goes on without statistics for now: {error}"
                warnings.warn(message, errors.UnstickWarning, stacklevel=3)
            return None
        self._failing = False
        return answer

    def wake(self) -> None:
        """The sidecars have answered someone else."""
        self._resting_until = 0.0
