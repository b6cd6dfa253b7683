"""Each family, from `attach` into SGLang's own class."""

import pytest

from support.families import FAMILIES
from support.sglang_classes import Rank
from support.trained import Trained


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_updates_equal_a_fresh_load(family, size, serve, tmp_path):
    with Trained(family, serve(), tmp_path) as run:
        run.check_two_updates(lambda folder, number: Rank(folder, number, size), size)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_two_updates_in_fp8_equal_a_fresh_load(family, serve, tmp_path):
    with Trained(family, serve(), tmp_path, "fp8") as run:
        run.check_two_updates(lambda folder, number: Rank(folder, number, 2), 2)


def test_its_llama_drops_block_scales_and_so_does_not_match(serve, tmp_path):
    with Trained("llama", serve(), tmp_path, "fp8") as run:
        run.step()
        rank = Rank(run.start)
        with rank.posing():
            unmatched = run.order(run.worker(rank.engine), "match")["unmatched"]
    assert len(unmatched) == 14
    assert all(name.endswith(".weight_scale_inv") for name in unmatched)
