"""The DeepSpeed engines whose forward pass could not be given the served bits."""

from collections.abc import Iterable

import torch
from deepspeed import DeepSpeedEngine, DeepSpeedHybridEngine

from unstick.errors import RefusedError
from unstick.integrations._deepspeed_masters import Engine, Part
from unstick.trainer.marks import sample_of
from unstick.trainer.pieces import Rounding, some


def check_engine(engine: Engine, rounding: Rounding) -> None:
    if not isinstance(engine, DeepSpeedEngine):
        raise RefusedError(
            "expected the engine that deepspeed.initialize or accelerator.prepare returns, "
            f"not a {type(engine).__name__}"
        )
    if problem := _problem_with_precision(engine, rounding) or _problem_with_features(engine):
        raise RefusedError(f"this DeepSpeed engine cannot be served: {problem}")


def _problem_with_precision(engine: Engine, rounding: Rounding) -> str | None:
    if engine.basic_optimizer is None:
        return "it has no optimizer, and so no fp32 masters"
    if engine.bf16_master_weights_and_gradients():
        return "bf16_master_weights_and_grads leaves no fp32 masters"
    if engine.fp16_master_weights_and_gradients():
        return "fp16_master_weights_and_grads leaves no fp32 masters"
    dtype = engine.get_data_types()[0]
    if dtype == torch.float32:
        return "it keeps no 16-bit weights: enable bf16 in its configuration"
    if dtype != rounding.dtype:
        advice = 'give mode="fp16"' if dtype == torch.float16 else "enable fp16 in place of bf16"
        return f"it computes in {dtype}, but mode {rounding.mode} serves {rounding.dtype}: {advice}"
    if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() != dtype:
        return f"torch_autocast would cast the served weights to {engine.torch_autocast_dtype()}"
    if engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights():
        return "zero_quantized_weights and zero_quantized_nontrainable_weights alter the weights"
    return None


def _problem_with_features(engine: Engine) -> str | None:
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    used = {
        "PEFT adapters": any(type(m).__module__.startswith("peft.") for m in engine.modules()),
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "DeepSpeed's MoE layers or expert parallelism": engine.has_moe_layers,
        "offload to NVMe": any(one is not None and one.device == "nvme" for one in offloads),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "the hybrid engine": isinstance(engine, DeepSpeedHybridEngine),
        "OptimizedLinear": any(hasattr(p, "ds_optim_param") for p in engine.module.parameters()),
    }
    found = [feature for feature, is_used in used.items() if is_used]
    return f"it uses {' and '.join(found)}" if found else None


def check_masters_match(parts: Iterable[tuple[str, Part]]) -> None:
    """Rounding the masters must not undo weights that were loaded past them."""

    def is_near(part: Part) -> bool:
        if part.master is None:
            return True
        limits = torch.finfo(part.weights.dtype)
        weights, master = (sample_of(one).float().cpu() for one in (part.weights, part.master))
        return torch.allclose(weights, master, limits.eps, limits.tiny, equal_nan=True)

    if apart := [name for name, part in parts if not is_near(part)]:
        raise RefusedError(
            f"the model's weights are not those of DeepSpeed's masters in {some(apart)}. "
            "If you have loaded them into the model, call engine.optimizer.refresh_fp32_params()"
        )
