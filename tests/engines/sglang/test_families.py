"""Each family, from `attach` into SGLang's own class."""

import pytest

from support.families import FAMILIES, FOR_FP8
from support.sglang_classes import Rank
from support.trained import Trained


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_updates_equal_a_fresh_load(family, size, serve, tmp_path):
    with Trained(family, serve(), tmp_path) as run:
        run.check_two_updates(lambda folder, number: Rank(folder, number, size), size)


@pytest.mark.parametrize("family", FOR_FP8)
def test_two_updates_in_fp8_equal_a_fresh_load(family, serve, tmp_path):
    with Trained(family, serve(), tmp_path, "fp8") as run:
        run.check_two_updates(lambda folder, number: Rank(folder, number, 2), 2)
