"""Masters that the sidecar reads in place, and tensors that are described once."""

import contextlib
import copy
import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import unstick
from support.stats import stats
from support.weights import BF16, chunk, fetch, masters, publish, publish_together, same


def mapped_by(sidecar):
    maps = Path(f"/proc/{sidecar.process.pid}/maps").read_text().splitlines()
    return [line.split()[1] for line in maps if "unstick-masters" in line]


def open_for_masters():
    """The other descriptors of this process come and go on gRPC's threads."""
    count = 0
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += "unstick-masters" in os.readlink(path)
    return count


def assorted():
    tied = torch.from_numpy(masters(33, 70))
    return {
        "embed": tied,
        "head": tied,
        "transposed": torch.from_numpy(masters(9, 5)).T,
        "array": masters(1001),
        "bf16": masters(7).astype(BF16),
        "count": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "halves": [chunk(masters(6, 10), rank, 2, axis=1) for rank in (0, 1)],
    }


def test_they_give_the_same_bits_and_figures_as_copied_ones(sidecar):
    # The large one takes two passes.
    plain = assorted() | {"large": masters(4_500_000)}
    shared = unstick.shared_copy(plain)
    assert shared["head"] is shared["embed"]
    with (
        unstick.Publisher(sidecar.address, run="plain") as one,
        unstick.Publisher(sidecar.address, run="shared") as other,
    ):
        for step in range(3):
            assert one.publish(plain, step).digest == other.publish(shared, step).digest
            assert mapped_by(sidecar) == ["r--s"]
            for tensors in (plain, shared):
                tensors["embed"] += 1e-5
                tensors["large"] -= 1e-6
    assert stats(sidecar, run="plain")[0].model == stats(sidecar, run="shared")[0].model


def test_ranks_may_differ_in_how_they_send(sidecar):
    w = masters(10, 64)
    ranks = [unstick.shared_copy({"w": chunk(w, 0, 2)}), {"w": chunk(w, 1, 2)}]
    first, _ = publish_together(sidecar, ranks)
    assert first.digest == publish(sidecar, {"w": w}, run="whole").digest


def test_each_step_reads_the_tensors_that_it_is_given(sidecar):
    values = [masters(100, seed=seed) for seed in range(6)]
    with unstick.Publisher(sidecar.address, keep=["*"]) as publisher:

        def check(step, tensors, in_place):
            publisher.publish(tensors, step)
            assert all(same(fetch(sidecar)[name], tensors[name]) for name in "ab")
            assert len(mapped_by(sidecar)) == in_place

        check(0, {"a": values[0], "b": values[1]}, False)
        shared = unstick.shared_copy({"a": values[2], "b": values[3]})
        check(1, shared, True)
        check(2, {"a": shared["b"], "b": shared["a"]}, True)
        del shared
        gc.collect()
        check(3, unstick.shared_copy({"b": values[4], "a": values[5]}), True)
        check(4, {"a": values[1], "b": values[0]}, False)


def test_they_outlive_the_sidecar_and_a_refusal(sidecar):
    shared = unstick.shared_copy({"w": masters(100)})
    with unstick.Publisher(sidecar.address) as publisher:
        first = publisher.publish(shared, 1)
        sidecar.restart()
        assert publisher.publish(shared, 1).digest == first.digest
        shared["w"][7] = np.nan
        with pytest.raises(unstick.RefusedError, match="'w'"):
            publisher.publish(shared, 2)
        shared["w"][7] = 0
        assert publisher.publish(shared, 2) == 2


@pytest.mark.parametrize("obstacle", ["another tensor", "strides", "stream"])
def test_a_copy_after_all_earns_one_warning(sidecar, obstacle):
    tensors = unstick.shared_copy({"w": masters(8, 8)})
    if obstacle == "another tensor":
        tensors["v"] = masters(3)
    elif obstacle == "strides":
        tensors["w"] = tensors["w"].T
    transport = "stream" if obstacle == "stream" else "shared"
    with unstick.Publisher(sidecar.address, keep=["*"], transport=transport) as publisher:
        with pytest.warns(unstick.UnstickWarning, match="copied after all"):
            publisher.publish(tensors, 1)
        publisher.publish(tensors, 2)
    assert same(fetch(sidecar)["w"], tensors["w"])


def test_the_memory_goes_with_its_last_tensor():
    gc.collect()
    before = open_for_masters()
    kept = unstick.shared_copy({"a": torch.ones(3), "b": np.ones(3)})["a"]
    assert kept.tolist() == [1, 1, 1]
    assert open_for_masters() > before
    del kept
    assert open_for_masters() <= before


def test_a_model_trains_on_them(sidecar):
    model = torch.nn.Linear(16, 16)
    model.load_state_dict(unstick.shared_copy(model.state_dict()), assign=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with unstick.attach(model, optimizer, address=sidecar.address) as bridge:
        model(torch.ones(16)).sum().backward()
        optimizer.step()
        assert mapped_by(sidecar)
        expected = publish(sidecar, copy.deepcopy(model.state_dict()), bridge.step, run="copy")
        assert bridge.version.digest == expected.digest


def test_prepared_tensors_are_followed_to_new_memory(sidecar):
    weight = torch.nn.Parameter(torch.from_numpy(masters(50)))
    target = torch.zeros(50)
    source, targets = unstick.Prepared({"w": weight}), unstick.Prepared({"w": target})
    with (
        unstick.Publisher(sidecar.address, keep=["*"]) as publisher,
        unstick.Subscriber(sidecar.address) as subscriber,
    ):
        for step in range(4):
            if step % 2:
                old = weight.data, target.data  # So that the addresses are new.
                weight.data, target.data = 2 * old[0], torch.zeros(50)
            weight.data += 1
            writes = target._version
            publisher.publish(source, step)
            subscriber.load_into(targets)
            assert torch.equal(target, weight)
            assert target._version > writes
        twin = copy.deepcopy(unstick.Prepared({"w": np.zeros(50, np.float32)}))
        subscriber.load_into(twin)
        assert same(twin["w"], target.numpy())
        weight.data = weight.data[:10]
        with pytest.raises(unstick.RefusedError, match="'w'"):
            publisher.publish(source, 9)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {"w": w.T},
        lambda w: {"w": w.view(2, 8)},
        lambda w: {"w": w.view(torch.int32)},
        lambda w: {"v": w},
        lambda w: {"w": w + 1},
    ],
)
def test_no_change_between_two_calls_is_missed(sidecar, change):
    w = torch.from_numpy(masters(4, 4))

    def outcome(publisher):
        try:
            return publisher.publish(change(w), 2).digest
        except unstick.RefusedError:
            return "refused"

    publish(sidecar, {"w": w}, run="fresh")
    with (
        unstick.Publisher(sidecar.address) as used,
        unstick.Publisher(sidecar.address, run="fresh") as fresh,
    ):
        used.publish({"w": w}, 1)
        assert outcome(used) == outcome(fresh)


def test_a_call_keeps_no_tensor_alive(sidecar):
    with unstick.Publisher(sidecar.address) as publisher:
        for step in (1, 2):
            w = torch.ones(3) / 3
            watch = weakref.ref(w)
            publisher.publish({"w": w}, step)
            del w
            assert watch() is None


def test_prepared_tensors_are_checked_like_any_others(sidecar):
    with pytest.raises(unstick.RefusedError, match="'w' is a list"):
        unstick.Prepared({"w": [1.0]})
    frozen = masters(5)
    frozen.flags.writeable = False
    prepared = unstick.Prepared({"w": frozen})
    publish(sidecar, prepared, keep=["*"])
    with unstick.Subscriber(sidecar.address) as subscriber:
        for _ in range(2):
            with pytest.raises(unstick.RefusedError, match="'w' is read-only"):
                subscriber.load_into(prepared)
