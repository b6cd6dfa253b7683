"""Shows what reaches the rollout process. Training needs none of this."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import unstick
from rollout import Engine
from rollout_hosts import RolloutHosts
from vllm_rollout import READER, VllmServer

_HEADER = """
                           weights changed    update delivered
step  version  digest     Unstick  nearest    Unstick  nearest   reward"""

_LEGEND = """
Both pairs of columns count from step 0, in the model's first layer. 'Update delivered' is the
share of the masters' movement that shows in the rollout process's bf16 weights, and that would
have shown after the usual cast.
"""


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors]).double()


class Report:
    """All ranks call it, and the one that has the engine prints."""

    def __init__(
        self,
        model: Any,  # noqa: ANN401
        engine: Engine | RolloutHosts | VllmServer | None,
        bridge: unstick.Bridge,
    ) -> None:
        self._watched = dict(model.model.layers[0].named_parameters("model.layers.0"))
        self._engine, self._bridge = engine, bridge
        self._start = self._masters()
        if engine is not None:
            print(_HEADER, flush=True)

    def add_row(self, reward: float | None) -> None:
        masters, version = self._masters(), self._bridge.version
        if self._engine is None or version is None:
            return
        if not all(s.held == version and s.verification == "read-back" for s in self._holders()):
            sys.exit(f"Not all hold version {version}: {self._holders()}")
        update = masters - self._start
        served = _flat(self._engine.weights(list(self._watched))), masters.bfloat16().double()
        moves = [weights - self._start for weights in served]
        cells = [f"{move.count_nonzero() / len(move):.2%}" for move in moves]
        cells += [
            f"{move @ update / (update @ update):.1%}" if update.any() else "-" for move in moves
        ]
        row = "{:4} {:8}  {}   {:>7}  {:>7}    {:>7}  {:>7}".format(
            version.step, version, version.digest[:8], *cells
        )
        print(row if reward is None else f"{row}   {reward:6.3f}", flush=True)

    def finish(self) -> None:
        self.add_row(None)
        if self._engine is not None:
            print(_LEGEND)
            for one in self._holders():
                print(f"{one.name} rank {one.rank}: version {one.held}, by {one.verification}")
            print(
                "The trainer and the rollout process were verified on the same bits at each step."
            )
            if (k3 := self._bridge.stats().get("mismatch/k3")) is not None:
                print(f"Their probabilities for the last rollouts differ by a k3 of {k3:.1e}.")
            self._ask_doctor()

    def _ask_doctor(self) -> None:
        folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        command = shutil.which("unstick", path=folders) or "unstick"
        print("\n$ unstick doctor", flush=True)
        subprocess.run([command, "doctor", "--address", self._bridge.address])

    def _holders(self) -> list[unstick.SubscriberStatus]:
        with unstick.Client(self._bridge.address) as client:
            return [one for one in client.status().subscribers if one.name != READER]

    def _masters(self) -> torch.Tensor:
        return _flat([parameter.full_tensor() for parameter in self._watched.values()])
