"""TRL's vLLM server as a registered engine, which can take an adapter, or fp8 weights."""

import json
import urllib.request
from typing import Any

from unstick.client import Client
from unstick.credentials import Credentials
from unstick.errors import UnstickError
from unstick.records import InFlight
from unstick.trainer import Bridge

_ANSWER_SECONDS = 120


class DrivenServer:
    """The server at `url`, which is the first rank's. It is added if the run has no engine."""

    def __init__(
        self, bridge: Bridge, url: str, credentials: Credentials | None, in_flight: InFlight
    ) -> None:
        self._bridge, self._url, self._credentials = bridge, url.rstrip("/"), credentials
        self._in_flight = in_flight
        self._added = False

    def sync(self) -> None:
        """Collective. Publishes the current step, and returns when the server has it."""
        ranks = self._bridge._ranks
        self._bridge.publish()  # First, so that a server that cannot take it is refused at once.
        if not self._added:
            with ranks.together():
                if ranks.rank == 0:
                    self._add()
            self._added = True
        version = self._bridge.wait_for_engines()
        with ranks.together():
            if ranks.rank == 0 and (label := self._label()) != str(version.number):
                raise UnstickError(
                    f"the run's engines serve version {version.number}, but TRL generates with "
                    f"{self._url}, which calls its weights {label!r}: add it with "
                    "`unstick engines add`, or wake it"
                )

    def _add(self) -> None:
        bridge = self._bridge
        with Client(bridge.address, run=bridge.run, credentials=self._credentials) as client:
            # One that is there may be this server, under another of its addresses.
            if not client.engines():
                client.add_engine(self._url, in_flight=self._in_flight)

    def _label(self) -> object:
        with urllib.request.urlopen(f"{self._url}/weight_info", timeout=_ANSWER_SECONDS) as answer:
            return json.load(answer)["weight_version"]


def drive_server(
    generation: Any,  # noqa: ANN401
    bridge: Bridge,
    credentials: Credentials | None,
    *,
    as_adapter: bool,
) -> None:
    """Takes the place of the sync of TRL's `VLLMGeneration`, which sends whole 16-bit weights."""
    url = ""
    if generation.accelerator.is_main_process:
        url = generation.vllm_client.base_url
        if as_adapter:
            generation.vllm_client.model = bridge.run
    generation.sync_weights = DrivenServer(bridge, url, credentials, "drain").sync
