"""Each stage trains on two ranks and resumes on three, computing with what engines are served."""

import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import unstick.integrations.deepspeed
from support import deepspeed_ranks as ds
from support import training
from support.job import run_job
from unstick.integrations import _deepspeed_setup


def attach(engine, address, setup):
    return unstick.integrations.deepspeed.attach(engine, address=address, run=setup, seed=5)


def train_and_save(address, folder, setup):
    engine = ds.start(setup)
    witness = ds.Witness(engine.module)
    with attach(engine, address, setup) as bridge:
        assert bridge.version is None
        for step in range(3):
            expected = ds.rounded(engine, step, "--seed", 5)
            if step:
                training.assert_same(training.served(address, setup), expected)
                dist.barrier()
            ds.train(engine)
            witness.assert_saw(expected)
        engine.save_checkpoint(folder / setup)
        masters = ds.masters_of(engine)
    name = "model.embed_tokens.weight"
    assert not training.same(training.served(address, setup)[name], masters[name].bfloat16())
    saved = folder / setup / "global_step3"
    if dist.get_rank() == 0:
        assert training.published_steps(address, setup) == [0, 1, 2, 3]
        if setup != "0":
            make_universal(saved)
        if setup not in ("0", "1-bf16-optimizer"):  # DeepSpeed's tool reads neither.
            # At stage 1 it leaves frozen parameters out.
            masters = {ds.FROZEN: masters[ds.FROZEN]}
            masters |= get_fp32_state_dict_from_zero_checkpoint(folder / setup)
        ds.assert_rounds_to_what_is_served(masters, saved, address, setup)
    dist.barrier()


def make_universal(saved):
    words = ["", "--input_folder", str(saved), "--output_folder", f"{saved}_universal"]
    words += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
    with mock.patch.object(sys, "argv", words):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def resume(address, folder, setup, *, attach_first):
    before = training.served(address, setup)
    engine = ds.start(setup, checkpoint={"load_universal": setup != "0"})
    witness = ds.Witness(engine.module)
    if not attach_first:
        engine.load_checkpoint(folder / setup)
    with attach(engine, address, setup) as bridge:
        if attach_first:
            engine.load_checkpoint(folder / setup)
        with torch.no_grad():
            engine(**ds.batch())
        witness.assert_saw(before)
        assert (bridge.step, bridge.version) == (3, None)
        ds.train(engine)
        witness.assert_saw(before)
        masters, expected = ds.masters_of(engine), ds.rounded(engine, 4, "--seed", 5)
        training.assert_same(training.served(address, setup), expected)
        engine(**ds.batch())
        witness.assert_saw(expected)
        bridge.record_rounding(folder / setup)
    if dist.get_rank() == 0:
        # Step 3 has come again with the same bits, and so is no new version.
        assert training.published_steps(address, setup) == [0, 1, 2, 3, 4]
        ds.assert_rounds_to_what_is_served(masters, folder / setup, address, setup)
    dist.barrier()


def each_setup(function, address, folder):
    ds.join()
    for number, setup in enumerate(ds.SETUPS):
        # With no GPU, offloaded masters would still lie beside the weights.
        with mock.patch.object(_deepspeed_setup, "_are_apart", return_value="offload" in setup):
            try:
                if function == "train":
                    train_and_save(address, folder, setup)
                else:
                    resume(address, folder, setup, attach_first=number % 2 == 0)
            except BaseException as error:
                raise AssertionError(f"in the set-up {setup}") from error


def test_each_stage_computes_with_the_served_bits_on_any_world_size(sidecar, tmp_path):
    run_job(2, each_setup, "train", sidecar.address, tmp_path)
    run_job(3, each_setup, "resume", sidecar.address, tmp_path)


def in_fp8(address, folder):
    warnings.filterwarnings("ignore", ".*(no multiple of 128|not served in fp8)")
    ds.join()
    for setup in ("2", "3"):
        engine = ds.start(setup)
        witness = ds.Witness(engine.module)
        options = {"address": address, "run": setup, "format": "fp8"}
        with unstick.integrations.deepspeed.attach(engine, **options):
            ds.train(engine)
            engine.save_checkpoint(folder / setup)
            engine.load_checkpoint(folder / setup)
            served = training.served(address, setup)
            assert served["model.layers.1.mlp.experts.down_proj"].dtype == torch.float8_e4m3fn
            with unstick.Client(address, run=setup) as client:
                scales = {
                    t.name: 2.0**t.exponent for t in client.manifest() if t.exponent is not None
                }
            values = {
                name: (t.float() * scales[name]).bfloat16() if name in scales else t
                for name, t in served.items()
                if not name.endswith("_scale_inv")
            }
            witness.seen.clear()
            engine(**ds.batch())
            witness.assert_saw(values)


def test_in_fp8_it_computes_with_the_served_values(sidecar, tmp_path):
    run_job(2, in_fp8, sidecar.address, tmp_path)
