"""TRL's AsyncGRPOTrainer, whose server then takes each version as a registered engine."""

import time

from transformers import Trainer

from unstick.integrations._trainer import AttachCallback
from unstick.integrations._trl_adapter import DrivenServer
from unstick.trainer import Bridge, Keywords
from unstick.trainer.options import options_of

_STARTS_ROLLOUTS = "_TrainBeginCallback"
_REPLACED = "_lora_sync", "_sync_weight_merged", "rollout_worker", "model_version"


class AsyncCallback(AttachCallback):
    """An adapter is served as one where TRL would have done so, and is otherwise merged."""

    def __init__(self, trainer: Trainer, keywords: Keywords) -> None:
        if getattr(trainer.model, "peft_config", None) and keywords.get("lora") is None:
            keywords["lora"] = "adapter" if getattr(trainer, "_lora_sync", False) else "merged"
        callbacks = trainer.callback_handler.callbacks
        self._starters = [one for one in callbacks if type(one).__name__ == _STARTS_ROLLOUTS]
        super().__init__(trainer, keywords)
        for starter in self._starters:
            trainer.remove_callback(starter)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        super().on_train_begin(*args, **kwargs)
        for starter in self._starters:  # It makes the first sync, so it must come after that.
            starter.on_train_begin(*args, **kwargs)

    def _problem(self, mode: str | None) -> str | None:
        trainer = self._trainer
        if not (self._starters and all(hasattr(trainer, name) for name in _REPLACED)):
            return "it sends weights to vLLM in another way than TRL 1.20's AsyncGRPOTrainer does"
        return super()._problem(mode)

    def _defaults(self) -> Keywords:
        return {**super()._defaults(), "publish_every": None}

    def _start(self, bridge: Bridge) -> None:
        trainer, options = self._trainer, options_of(self._keywords)
        # As in TRL, requests that are running go on with the new weights.
        server = DrivenServer(
            bridge, trainer.args.vllm_server_base_url, options.credentials, "keep"
        )

        def sync(began: float) -> tuple[float, float, float]:
            """Returns when the pause, the barrier and the transfer ended, for TRL's log."""
            server.sync()
            if trainer.accelerator.is_main_process:
                # Only now, so that no rollout counts as newer than its weights.
                trainer.model_version += 1
                trainer.rollout_worker.update_model_version(trainer.model_version)
            return began, began, time.time()

        trainer._lora_sync, trainer.weight_transfer, trainer._sync_weight_merged = False, None, sync
        if trainer.accelerator.is_main_process:
            trainer.vllm_client.wait_for_server_ready()
            requests = trainer.rollout_worker._loop_kwargs
            requests["lora_name"] = None  # Or TRL would ask for a new name at each version.
            if options.lora == "adapter":
                requests["model_name"] = bridge.run
