"""One publisher: the bits, the run's definition, and refusals."""

import pickle

import numpy as np
import pytest

import unstick
from support import contract
from support.sidecar import eventually
from support.weights import fetch, masters, publish, same


@pytest.mark.parametrize(
    ("options", "tick"),
    [({}, 7), ({"redraw_every": 3}, 2), ({"mode": "held"}, 0), ({"seed": 2**64 - 1}, 7)],
)
def test_served_bits_follow_the_contract(sidecar, transport, options, tick):
    tensors = {"a.weight": masters(33, 129), "层.größe": masters(5), "scalar": masters()}
    publish(sidecar, tensors | {"empty": masters(0, 3)}, 7, transport=transport, **options)
    served = fetch(sidecar, transport=transport)
    for name, values in tensors.items():
        expected = contract.stochastic(values, name, seed=options.get("seed", 0), tick=tick)
        assert same(served[name], expected)
    assert served["empty"].shape == (0, 3)


def test_the_version_has_exact_counts_and_the_documented_digest(sidecar):
    w, ids = masters(3000), np.arange(5)
    w[:10] = 0.5
    w[10] = np.finfo(np.float32).max
    with unstick.Publisher(sidecar.address) as publisher:
        first, second = (publisher.publish({"w": w, "ids": ids}, step) for step in (1, 2))
    before, after = (contract.stochastic(w, "w", tick=step) for step in (1, 2))
    on_grid = int((w.view(np.uint32) & 0xFFFF == 0).sum())
    assert first.counts.changed is None
    assert second.counts == unstick.Counts(3000, int((before != after).sum()), on_grid, 1)
    assert (second, second.step, second.tensors, second.bytes) == (2, 2, 2, 6040)
    assert second.digest == contract.model_digest(
        {
            "w": ("bfloat16", (3000,), contract.digest(after)),
            "ids": ("int64", (5,), contract.digest(ids)),
        }
    )
    assert pickle.loads(pickle.dumps(second)).digest == second.digest


@pytest.mark.parametrize("elements", [1023, 1024, 1025, 3 * 1024, 4 * 1024 + 1, 9 * 1024])
def test_tensors_around_the_size_of_a_chunk_and_of_the_ring(sidecar, transport, elements):
    w = masters(elements)
    publish(sidecar, {"w": w}, transport=transport)
    assert same(fetch(sidecar, transport=transport)["w"], contract.stochastic(w, "w", tick=1))


def test_a_model_of_only_empty_tensors(sidecar, transport):
    assert publish(sidecar, {"w": masters(0)}, transport=transport) == 1
    assert fetch(sidecar, transport=transport)["w"].size == 0


def test_wrapper_names_do_not_change_the_bits(sidecar):
    w = masters(100)
    publish(sidecar, {"module._orig_mod.a._checkpoint_wrapped_module.weight": w})
    assert same(fetch(sidecar)["a.weight"], contract.stochastic(w, "a.weight", tick=1))


def test_a_kept_router_arrives_exactly_at_every_step(sidecar):
    router = np.array([1 + 2**-20, -np.inf], np.float32)
    for step, options in enumerate([{"keep": ["*.gate.weight"]}, {}]):
        publish(sidecar, {"0.gate.weight": router, "w": masters(9)}, step, **options)
        assert same(fetch(sidecar)["0.gate.weight"], router)


def test_a_tie_sent_under_one_name_and_then_both(sidecar):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    w = masters(50, 8)
    with unstick.Publisher(sidecar.address) as publisher:
        publisher.publish({embedding: w}, 1)
        # Sharing memory; as a copy, the way FSDP2 shows it; and under the alias alone.
        for step, tensors in enumerate(
            [{head: w, embedding: w}, {head: w.copy(), embedding: w}, {head: w}], 2
        ):
            assert publisher.publish(tensors, step).tensors == 1
            served = fetch(sidecar)
            assert same(served[head], contract.stochastic(w, embedding, tick=step))
            assert same(served[head], served[embedding])
        with pytest.raises(unstick.RefusedError, match=r"tied to 'lm_head.weight', but their"):
            publisher.publish({head: w + 1, embedding: w}, 9)


def test_a_declared_tie_joins_copies(sidecar):
    w = masters(40)
    publish(sidecar, {"a": w, "b": w.copy()}, ties=[["a", "b"]])
    assert same(fetch(sidecar)["a"], contract.stochastic(w, "b", tick=1))


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7F800001, 0xFFC00000, 0x7F800000, 0xFF800000])
def test_a_non_finite_master_is_refused_and_the_last_version_stays(sidecar, transport, bits):
    good = masters(60, 50)
    bad = good.copy()
    bad.view(np.uint32)[41, 7] = bits
    with unstick.Publisher(sidecar.address, transport=transport) as publisher:
        publisher.publish({"w": good}, 1)
        with pytest.raises(unstick.RefusedError, match=r"'w' .* index 2057, element \[41, 7\]"):
            publisher.publish({"w": bad}, 2)
        assert bad.view(np.uint32)[41, 7] == bits
        assert same(fetch(sidecar)["w"], contract.stochastic(good, "w", tick=1))
        assert "step 2 was refused" in sidecar.run_status()["last_refusal"]
        assert publisher.publish({"w": good}, 2) == 2


def test_a_nan_in_a_kept_tensor_is_refused(sidecar):
    with pytest.raises(unstick.RefusedError, match="'h' has a NaN at index 1"):
        publish(sidecar, {"w": masters(4), "h": np.array([np.inf, np.nan], np.float16)})


@pytest.mark.parametrize(
    ("changes", "options", "difference"),
    [
        ({"b": None}, {}, "tensor 'b' is missing"),
        ({"c": masters(2)}, {}, "tensor 'c' is new"),
        ({"a": masters(3, 2)}, {}, r"'a' is float32 \[3, 2\], not float32 \[2, 3\]"),
        ({"b": np.zeros(4, np.float16)}, {}, r"'b' is float16 \[4\], not float32"),
        ({}, {"keep": ["b"]}, "'b' is kept, not rounded"),
        ({}, {"seed": 0}, "seed is 0, not 3"),
        ({}, {"mode": "nearest"}, "mode is nearest, not stochastic"),
        ({}, {"redraw_every": 2}, "redraw_every is 2, not 1"),
    ],
)
def test_a_changed_run_is_refused_unless_started_afresh(sidecar, changes, options, difference):
    tensors = {"a": masters(2, 3), "b": masters(4)}
    changed = {name: value for name, value in (tensors | changes).items() if value is not None}
    with unstick.Publisher(sidecar.address, seed=3) as trainer:
        trainer.publish(tensors, 1)
        with pytest.raises(unstick.RefusedError, match=difference):
            publish(sidecar, changed, 2, **options)
        assert trainer.publish(tensors, 2) == 2, "the refused publisher must not shut it out"
    assert publish(sidecar, changed, 0, afresh=True, **options) == 3
    assert fetch(sidecar).keys() == changed.keys()


def test_a_refused_first_publisher_fixes_nothing(sidecar):
    with pytest.raises(unstick.RefusedError):
        publish(sidecar, {"w": masters(4) * np.nan}, seed=1)
    eventually(lambda: sidecar.json("status")["runs"] == [])
    assert publish(sidecar, {"other": masters(5)}, seed=2) == 1


def test_later_publishers_inherit_and_runs_are_apart(sidecar):
    publish(sidecar, {"w": masters(4)}, 1, run="a", seed=3, mode="held")
    version = publish(sidecar, {"w": masters(4)}, 2, run="a")
    assert (version, version.seed, version.mode, version.epoch) == (2, 3, "held", 2)
    version = publish(sidecar, {"x": masters(5)}, 2, run="b")
    assert (version, version.seed, version.mode, version.epoch) == (1, 0, "stochastic", 1)


def test_only_the_current_step_and_bits_give_the_same_version(sidecar):
    w = masters(100)
    steps = [(5, w), (5, w), (5, w + 1), (6, w), (5, w)]
    assert [publish(sidecar, {"w": values}, step) for step, values in steps] == [1, 1, 2, 3, 4]


def test_likely_mistakes_earn_a_warning(sidecar):
    with pytest.warns(unstick.UnstickWarning, match="'gate' matches no tensor") as caught:
        publish(sidecar, {"0.gate.weight": masters(4)}, keep=["gate"])
    assert caught.pop(unstick.UnstickWarning).filename.endswith("weights.py")
    with pytest.warns(unstick.UnstickWarning, match="a is rounded and exported as 'typo'"):
        publish(sidecar, {"a": masters(4)}, run="tied", ties=[["a", "typo"]])
    with pytest.warns(unstick.UnstickWarning, match="nothing is rounded"):
        publish(sidecar, {"w": np.zeros(4, np.float16)}, run="half")


def test_a_run_above_the_budget_is_refused(serve):
    sidecar = serve("--memory-budget", "1MiB", "--chunk-size", "4096")
    with pytest.raises(unstick.ExhaustedError, match=r"3 copies of 390.6 KiB.*--memory-budget"):
        publish(sidecar, {"w": masters(200_000)})
    assert publish(sidecar, {"w": masters(100_000)}) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "seed must be a whole number"),
        ({"seed": 1.5}, "seed must be a whole number"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"keep": "*.gate"}, "keep must be a list"),
        ({"ties": ["a", "b"]}, "a tie must be a list"),
        ({"redraw_every": 0}, "redraw_every must be"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not below"),
        ({"run": "a\nb"}, "no control characters"),
        ({"timeout": float("inf")}, "timeout must be"),
        ({"transport": "pigeon"}, "transport must be"),
        ({"files": {"../config.json": b"{}"}}, "is not the name of a config"),
    ],
)
def test_bad_arguments_are_named(sidecar, options, cause):
    with pytest.raises(unstick.RefusedError, match=cause):
        unstick.Publisher(sidecar.address, **options)


def test_keep_patterns_with_the_same_effect_are_the_same_run(sidecar):
    tensors = {"a": masters(4), "b": masters(5), "w": masters(6)}
    for keep in (["a", "b"], ["b", "a", "b"], ["[ab]"]):
        assert publish(sidecar, tensors, keep=keep) == 1
