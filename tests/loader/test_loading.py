"""The engine-neutral worker loads through an engine's own loader, and reads the result back."""

import functools
import json
import weakref

import pytest
import torch

import unstick
from support import toy_engine
from support.toy_engine import EMBED, HEAD, ToyEngine

Q, K, OUT, NORM = (f"layers.1.{kind}" for kind in ("q", "k", "out", "norm"))
TENSORS = 9


def same(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


def status(sidecar):
    with unstick.Client(sidecar.address) as client:
        return [one for one in client.status().subscribers if one.name == "toy" and one.connected]


class Layerwise(ToyEngine):
    """Keeps a layer's tensors until the end, loads them into new memory, and copies that back."""

    def begin(self):
        self.kept = []

    def load_weights(self, weights):
        if weights[0][1].is_meta:
            super().load_weights(weights)
        else:
            self.kept += weights

    def finish(self):
        live, self.model = self.model, ToyEngine(self.rank, self.world_size).model
        super().load_weights(self.kept)
        for old, new in zip(live.parameters(), self.model.parameters(), strict=True):
            old.data.copy_(new)
        self.model, self.kept = live, []


@pytest.mark.parametrize("kind", [ToyEngine, Layerwise])
@pytest.mark.parametrize("size", [1, 2])
def test_fused_sliced_padded_and_tied_tensors_are_read_back(sidecar, publish, start, kind, size):
    ranks = [start(kind(rank, size), group_bytes=1) for rank in range(size)]
    addresses = [p.data_ptr() for p in ranks[0].engine.model.parameters()]
    for step in (1, 2):
        version, served = publish(step)
        for rank in ranks:
            report = rank.order("load", version)
            assert (report["version"], report["read_back"]) == (version, TENSORS), report
            assert not any(report[key] for key in ("received", "unmatched", "unfilled", "error"))
            assert rank.engine.holds(served)
    assert [(one.held, one.verification) for one in status(sidecar)] == [(2, "read-back")] * size
    assert addresses == [p.data_ptr() for p in ranks[0].engine.model.parameters()]


def test_a_rank_that_streams_takes_deltas_into_its_mirror(sidecar, publish, start, monkeypatch):
    streaming = functools.partial(unstick.Subscriber, transport="stream", deltas="always")
    monkeypatch.setattr("unstick.engines.worker.Subscriber", streaming)
    monkeypatch.setenv("UNSTICK_MIRROR", "1")
    rank, streamed = start(ToyEngine(1, 2), group_bytes=1), []
    for step in (1, 2):
        version, served = publish(step, lambda _: toy_engine.masters(1))
        report = rank.order("load", version)
        assert (report["version"], report["read_back"]) == (version, TENSORS), report
        assert rank.engine.holds(served)
        streamed.append(status(sidecar)[0].bytes_streamed)
    assert 0 < streamed[1] < streamed[0]


def test_a_rank_fetches_only_its_slices(sidecar, publish, start):
    version, served = publish(1)
    start(ToyEngine(1, 2)).order("load", version)
    whole = {name: tensor.nbytes for name, tensor in served.items() if name != HEAD}
    mine = sum(size if name.endswith("norm") else size // 2 for name, size in whole.items())
    assert status(sidecar)[0].bytes_delivered == mine


def test_staging_is_one_group_of_whole_layers_at_a_time(publish, start):
    rank, staged = start(group_bytes=500), []

    def copy(target, source):
        if not source.is_meta:
            assert all(earlier() is None for earlier in staged)
            staged.append(weakref.ref(source.untyped_storage()))
        target.copy_(source)

    rank.engine.hooks = {"layers.0.q": copy, Q: copy}
    assert rank.order("load", publish(1)[0])["error"] == ""
    assert len(staged) == 2
    assert {EMBED, HEAD} in map(set, rank.engine.calls)
    assert [K, NORM, OUT, Q] in rank.engine.calls


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "detour",
    [
        lambda source: source.t().contiguous().t(),
        lambda source: source.to("cpu", copy=True).reshape(-1).view_as(source),
        lambda source: torch.cat(source.chunk(2)),
        lambda source: source.clone().t().contiguous().t(),
    ],
)
def test_copies_are_followed_through_temporaries(publish, start, detour, inference):
    rank = start()
    rank.engine.hooks[OUT] = lambda target, source: target.copy_(detour(source))
    with torch.inference_mode(inference):
        assert rank.order("load", publish(1)[0])["read_back"] == TENSORS


@pytest.mark.parametrize(("dtype", "received"), [(torch.float32, []), (torch.float16, [NORM])])
def test_only_a_cast_that_keeps_every_value_is_read_back(publish, start, dtype, received):
    rank = start()
    rank.engine.model.layers[1].norm.data = torch.zeros(8, dtype=dtype)
    assert rank.order("load", publish(1)[0])["received"] == received


def quantize(layer):
    layer.qk.data.copy_(layer.qk.mul(4).round().div(4))


def scale_in_place(layer):
    layer.qk.data.mul_(2)


def pack_elsewhere(layer):
    layer.packed = layer.qk.flip(0)


@pytest.mark.parametrize("process", [quantize, scale_in_place, pack_elsewhere])
def test_what_is_transformed_is_only_received_but_still_watched(sidecar, publish, start, process):
    rank = start()
    layer = rank.engine.model.layers[1]
    rank.engine.finish = lambda: process(layer)
    report = rank.order("load", publish(1)[0])
    assert (report["received"], report["read_back"]) == ([K, Q], TENSORS - 2)
    assert status(sidecar)[0].verification == "received"
    assert rank.order("verify")["version"] == 1
    getattr(layer, "packed", layer.qk).data.view(torch.int16)[0, 0] ^= 1
    assert "layers.1." in rank.order("verify")["error"]


def flip_unseen(tensor):
    """As a kernel that PyTorch does not dispatch would."""
    with torch._C._DisableTorchDispatch():
        tensor.data.view(torch.int16).view(-1)[0] ^= 1


@pytest.mark.parametrize("declared", [False, True])
def test_an_unseen_change_fails_unless_the_engine_repacks_there(publish, start, declared):
    rank = start()
    rank.engine.finish = lambda: flip_unseen(rank.engine.model.layers[1].out)
    rank.engine.may_repack = lambda name: declared
    report = rank.order("load", publish(1)[0])
    if declared:
        assert report["received"] == [OUT]
    else:
        assert report["error"] == f"wrong weights: the engine holds wrong bits in tensor '{OUT}'"


def forget_to_copy(target, source):
    pass


def copy_elsewhere(target, source):
    torch.empty_like(target).copy_(source)


def compute_and_drop(target, source):
    source.float().abs().max()


def copy_then_clear(target, source):
    target.copy_(source)[0].zero_()


def copy_wrongly(target, source):
    flip_unseen(target.copy_(source))


@pytest.mark.parametrize(
    "fault", [forget_to_copy, copy_elsewhere, compute_and_drop, copy_then_clear, copy_wrongly]
)
def test_an_engine_that_acknowledges_a_bad_load_fails(sidecar, publish, start, fault):
    rank = start()
    assert rank.order("load", publish(1)[0])["version"] == 1
    rank.engine.hooks[K] = fault
    report = rank.order("load", publish(2)[0])
    assert report["version"] is None
    assert f"tensor '{K}'" in report["error"]
    assert status(sidecar)[0].held is None
    assert rank.order("check")["version"] is None


def test_repacking_does_not_excuse_a_tensor_that_was_never_copied(publish, start):
    rank = start()
    rank.engine.may_repack = lambda name: True
    rank.engine.finish = lambda: quantize(rank.engine.model.layers[1])
    assert rank.order("load", publish(1)[0])["version"] == 1
    rank.engine.hooks[K] = compute_and_drop
    assert f"did not load tensor '{K}'" in rank.order("load", publish(2)[0])["error"]


def test_two_tensors_in_one_place_fail(publish, start):
    rank = start()
    rank.engine.hooks[Q] = lambda _, source: rank.engine.place(K, source)[0].copy_(source)
    assert f"'{K}' (in layers.1.qk)" in rank.order("load", publish(1)[0])["error"]


def test_a_slice_that_was_not_fetched_is_never_verified(publish, start):
    rank = start(ToyEngine(0, 2))
    assert rank.order("load", publish(1)[0])["version"] == 1
    rank.engine.rank = 1
    assert "another part of tensor" in rank.order("load", publish(2)[0])["error"]


def test_a_failed_load_is_abandoned_and_spoils_no_later_one(publish, start):
    rank, abandoned = start(group_bytes=1), []
    rank.engine.abandon = lambda: abandoned.append(True)
    rank.order("load", publish(1)[0])
    rank.engine.hooks[Q] = lambda *_: 1 / 0
    assert rank.order("load", publish(2)[0])["error"] == "ZeroDivisionError: division by zero"
    assert abandoned
    rank.engine.hooks.clear()
    version, served = publish(3)
    assert rank.order("load", version)["version"] == 3
    assert rank.engine.holds(served)


def wrapped(weights):
    return {name.replace("1.k", "1.base_layer.k"): tensor for name, tensor in weights.items()}


def test_a_match_lists_what_differs_and_writes_nothing(publish, start):
    rank = start()
    for parameter in rank.engine.model.parameters():
        parameter.data.fill_(7)
    before = rank.engine.state()
    version, _ = publish(1, wrapped)
    report = rank.order("match", version)
    assert (report["unmatched"], report["unfilled"]) == (["layers.1.base_layer.k"], ["layers.1.qk"])
    assert same(before, rank.engine.state())

    report = rank.order("load", version, names={"layers.1.base_layer.k": K})
    assert (report["read_back"], report["unmatched"], report["unfilled"]) == (TENSORS, [], [])


def test_a_tensor_of_another_shape_is_unmatched(publish, start):
    version, _ = publish(1, lambda weights: weights | {NORM: torch.ones(5)})
    assert start().order("match", version)["unmatched"] == [NORM]


def test_skipping_leaves_whole_parameters_alone_and_refuses_parts(publish, start):
    rank = start()
    version, _ = publish(1)
    report = rank.order("load", version, names={NORM: None})
    assert (report["read_back"], report["unmatched"], report["unfilled"]) == (8, [], [])
    assert "only part of layers.1.qk" in rank.order("match", version, names={K: None})["error"]


def test_a_skip_waives_no_other_parameter(publish, start):
    rank = start()
    rank.engine.model.extra = torch.nn.Parameter(torch.ones(1))
    assert rank.order("match", publish(1)[0], names={NORM: None})["unfilled"] == ["extra"]


def test_a_load_that_spoils_what_is_skipped_fails(publish, start):
    rank = start()
    rank.engine.finish = lambda: rank.engine.model.layers[1].norm.data.add_(1)
    assert f"changed {NORM}" in rank.order("load", publish(1)[0], names={NORM: None})["error"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_cast_into_a_quantized_parameter_is_refused(publish, start, dtype):
    rank = start()
    rank.engine.model.layers[1].out.data = torch.zeros(8, 8, dtype=dtype)
    assert (
        f"cast tensor '{OUT}' to {dtype} with no scale"
        in rank.order("match", publish(1)[0])["error"]
    )


def test_only_a_ranks_slices_take_memory(publish, start):
    rank, sizes = start(ToyEngine(1, 2)), []

    def copy(target, source):
        if not source.is_meta:
            sizes.append(source.untyped_storage().nbytes() / target.nbytes)
        target.copy_(source)

    rank.engine.hooks = dict.fromkeys((Q, OUT, EMBED), copy)
    assert rank.order("load", publish(1)[0])["read_back"] == TENSORS
    assert sizes == [1, 1, 1]


@pytest.mark.parametrize("process", [lambda layer: None, scale_in_place])
def test_what_is_fetched_in_place_passes_the_loader_by(publish, start, process):
    rank = start(ToyEngine(1, 2))
    rank.engine.takes_directly = lambda name: name.endswith(("qk", "out", "embed"))
    rank.engine.finish = lambda: process(rank.engine.model.layers[1])
    version, served = publish(1)
    report = rank.order("load", version)
    # The embedding's loader also writes padding.
    assert {name for call in rank.engine.calls for name in call} == {
        EMBED,
        HEAD,
        NORM,
        "layers.0.norm",
    }
    assert report["received"] == ([K, Q] if process is scale_in_place else [])
    assert rank.engine.holds(served) == (process is not scale_in_place)
    flip_unseen(rank.engine.model.layers[0].out)
    assert "layers.0.out" in rank.order("verify")["error"]


def test_an_engine_that_takes_nothing_holds_no_version(publish, start):
    rank = start()
    rank.engine.load_weights = lambda weights: None
    assert "takes none" in rank.order("load", publish(1)[0])["error"]


def test_a_flipped_bit_is_named(publish, start):
    rank = start(ToyEngine(1, 2))
    rank.order("load", publish(1)[0])
    assert rank.order("verify")["version"] == 1
    rank.engine.model.layers[1].qk.data.view(torch.int16)[-1, -1] ^= 1
    report = rank.order("verify")
    assert report["version"] is None
    assert report["error"].endswith(f"version 1 of tensor '{K}' (in layers.1.qk)")


def test_a_check_notices_replaced_weights(publish, start):
    rank = start()
    rank.order("load", publish(1)[0])
    assert rank.order("check")["version"] == 1
    rank.engine.model = ToyEngine().model
    assert rank.order("check")["version"] is None


def test_a_sleeping_engine_is_not_touched(publish, start):
    rank = start()
    version, _ = publish(1)
    rank.order("load", version)
    rank.worker.asleep, rank.engine.model = True, None
    for action in ("check", "verify", "match", "load"):
        assert rank.order(action, version)["error"] == "the engine is asleep"
    state = '{"action": "state"}'
    assert rank.worker.obey(state) == {"asleep": True, "holds": True, "error": ""}
    rank.worker.asleep = False
    rank.worker.forget()
    assert rank.worker.obey(state) == {"asleep": False, "holds": False, "error": ""}


def test_a_check_that_cannot_run_is_no_loss(publish, start):
    rank = start()
    rank.order("load", publish(1)[0])
    rank.engine.tensors = lambda: 1 / 0
    report = rank.order("verify")
    assert (report["version"], report["error"]) == (1, "ZeroDivisionError: division by zero")


def test_bad_orders_are_answered_and_never_raise(sidecar, start, short_path):
    rank = start()
    assert "not an order" in rank.worker.obey("{")["error"]
    assert "not an order" in rank.worker.obey("{}")["error"]
    assert "no action 'dance'" in rank.order("dance")["error"]
    nowhere = {"action": "check", "request": "r", "address": f"unix:{short_path}/none"}
    reply = rank.worker.obey(json.dumps(nowhere))
    assert reply["request"] == "r"
    assert f"{short_path}/none" in reply["error"]


def test_a_dry_run_follows_a_tensor_into_pinned_memory(publish, start):
    """Engines pin adapters on a GPU, and a tensor with no values cannot be pinned."""
    publish(1)
    rank = start()
    rank.engine.hooks[NORM] = lambda target, source: target.copy_(source.pin_memory())
    report = rank.order("match")
    assert (report["error"], report["unmatched"], report["unfilled"]) == ("", [], [])


def test_stacked_tensors_are_read_back_from_longer_rows(publish, start):
    class Stacking(ToyEngine):
        def load_weights(self, weights):
            given = dict(weights)
            stack = torch.cat([given.pop(Q), given.pop(K)])
            self.model.layers[1].qk.data.zero_()
            self.model.wide[:, : stack.shape[1]].copy_(stack)
            super().load_weights(list(given.items()))

    version, _ = publish(1)
    engine = Stacking()
    engine.model.wide = torch.zeros(16, 11, dtype=torch.bfloat16)
    rank = start(engine)
    report = rank.order("load", version)
    assert (report["read_back"], report["received"]) == (TENSORS, [])
    engine.model.wide[-1, 7] += 1
    assert K in rank.order("verify")["error"]
