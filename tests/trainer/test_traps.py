"""Ways in which the forward pass could get other bits than the engines, with no error."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard, register_fsdp_forward_method

import unstick
from support import toy, training
from support.job import run_job

SETUPS = ["ddp", "fsdp1", "fsdp2"]


def attached(setup, address, seed=0, **options):
    model = getattr(toy, setup)(toy.Toy(seed))
    optimizer = training.adam(model)
    return model, optimizer, unstick.attach(model, optimizer, address=address, **options)


def assert_at(step, model):
    training.assert_computes_with(model, training.rounded(training.gathered(model), step))


def first_forward(address):
    model, _, _ = attached("fsdp2", address)
    masters = training.gathered(model)
    expected = training.rounded(masters, 0)
    assert not training.same(expected["head.weight"], masters["head.weight"].bfloat16())
    training.assert_computes_with(model, expected)


def test_fsdp2s_lazy_initialization_does_not_bring_back_nearest_rounding(sidecar):
    run_job(3, first_forward, sidecar.address)


def replaced_storage(address):
    model = toy.fsdp2(toy.Toy(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    optimizer = training.adam(model)
    unstick.attach(model, optimizer, address=address)
    for step in (1, 2):
        training.train(model, optimizer, step)
        before = model.embed.weight.to_local()
        model._apply(torch.clone)  # What `to` does when there is another device.
        assert model.embed.weight.to_local().data_ptr() != before.data_ptr()
        assert_at(step, model)


def test_offloading_may_replace_the_storage(sidecar):
    run_job(3, replaced_storage, sidecar.address)


def there_and_back(address):
    model, _, bridge = attached("fsdp2", address)
    assert_at(0, model)
    # As after a trip to the host and back, if the GPU's allocator hands out the same addresses.
    with mock.patch("unstick.trainer.fsdp2.forward_buffer", lambda *a: torch.zeros_like(a[-1])):
        model.reshard()
        for weight in bridge._setup._weights:
            weight.reset_sharded_param()
    assert_at(0, model)


def test_masters_that_come_back_to_the_same_addresses_are_rounded_again(sidecar):
    run_job(1, there_and_back, sidecar.address)


def evaluation_before_the_step(setup, address, publish_every):
    model, optimizer, _ = attached(setup, address, publish_every=publish_every)
    for step in (0, 1):
        model(toy.batch()).backward()
        with torch.no_grad():
            model(toy.batch())
        optimizer.step()
        toy.seen.clear()
        # Before gathering the masters, which would reshard the root.
        with torch.no_grad():
            model(toy.batch())
        training.assert_seen(training.rounded(training.gathered(model), step + 1))


@pytest.mark.parametrize("setup", ["fsdp1", "fsdp2"])
def test_a_root_left_gathered_by_an_evaluation_does_not_go_stale(setup, sidecar):
    run_job(2, evaluation_before_the_step, setup, sidecar.address, 2)


def prefetch(address):
    model, optimizer, bridge = attached("fsdp2", address, overlap=True)
    for step in (1, 2):
        training.train(model, optimizer)
        if step == 2 and training.rank() == 0:
            assert bridge.version.step == 2  # As for a log. It must not set this rank apart.
        model.unshard(async_op=True)
        toy.seen.clear()
        model(toy.batch()).backward()
        training.assert_seen(training.rounded(training.gathered(model), step))


def test_a_prefetch_right_after_the_step_does_not_gather_the_old_bits(sidecar):
    run_job(2, prefetch, sidecar.address)


def generation(address):
    model, optimizer, _ = attached("fsdp2", address, overlap=True)
    model.generate = lambda: [model(toy.batch(token)) for token in range(2)]
    register_fsdp_forward_method(model, "generate")
    for step in range(2):
        toy.seen.clear()
        with torch.no_grad():
            model.generate()
        training.assert_seen(training.rounded(training.gathered(model), step))
        training.train(model, optimizer)


def test_a_method_that_fsdp2_wraps_gathers_the_served_bits(sidecar):
    run_job(2, generation, sidecar.address)


def loss_outside_the_model(address):
    model, _, bridge = attached("plain", address)
    with bridge.computing():
        model(toy.batch())
        weight = model.head.weight
    assert training.same(weight.detach(), training.served(address)["head.weight"])
    weight.sum().backward()
    assert model.head.weight.grad.equal(torch.ones(toy.WORDS, toy.WIDTH))


def test_a_loss_outside_the_model_can_ask_for_the_served_bits(sidecar):
    run_job(None, loss_outside_the_model, sidecar.address)


def load_in_place(setup, address, folder):
    other = getattr(toy, setup)(toy.Toy(seed=1))
    dcp.save(other.state_dict(), checkpoint_id=folder)
    model, optimizer, bridge = attached(setup, address)
    state = model.state_dict()
    training.train(model, optimizer)
    assert_at(1, model)
    dcp.load(state, checkpoint_id=folder)
    expected = training.rounded(training.gathered(other), 1)
    training.assert_computes_with(model, expected)
    bridge.wait_for_engines(0)
    training.assert_same(training.served(address), expected)


@pytest.mark.parametrize("setup", ["ddp", "fsdp2"])
def test_a_checkpoint_loaded_in_place_is_noticed(setup, sidecar, tmp_path):
    run_job(2, load_in_place, setup, sidecar.address, tmp_path)


def one_edited_weight(address):
    model, _, _ = attached("plain", address)
    assert_at(0, model)
    with torch.no_grad():
        model.embed.weight[0, 1] = 3.3
    assert_at(0, model)


def test_an_edit_between_the_sampled_weights_is_noticed(sidecar):
    run_job(None, one_edited_weight, sidecar.address)


def one_edited_part(address):
    model = toy.fsdp1(toy.Toy(), use_orig_params=True)
    unstick.attach(model, training.adam(model), address=address)
    assert_at(0, model)
    model.blocks[0].gain.data.add_(1)
    assert_at(0, model)
    with torch.no_grad():
        model.blocks[1].experts[1:2] = 3.3
    assert_at(0, model)


def test_an_edit_to_a_small_part_of_a_flat_parameter_is_noticed(sidecar):
    run_job(2, one_edited_part, sidecar.address)


def make_optimizer(model, kind):
    return training.adam(model) if kind == "adam" else torch.optim.SGD(model.parameters(), 0.1)


def train_and_save(setup, kind, address, folder):
    model = getattr(toy, setup)(toy.Toy())
    optimizer = make_optimizer(model, kind)
    with unstick.attach(model, optimizer, address=address, seed=9) as bridge:
        for step in range(5):
            training.train(model, optimizer, step)
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)
        saved = bridge.version.digest
        training.train(model, optimizer)
        return saved


def resume(setup, kind, address, folder):
    model = getattr(toy, setup)(toy.Toy(seed=1))
    optimizer = make_optimizer(model, kind)
    bridge = unstick.attach(model, optimizer, address=address)  # It inherits the seed.
    with torch.no_grad():
        model(toy.batch())
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append("a rehearsal"))
    weights, state = get_state_dict(model, optimizer)
    assert steps
    dcp.load({"weights": weights, "state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    toy.seen.clear()
    model(toy.batch()).backward()
    training.assert_seen(training.rounded(training.gathered(model), 5, "--seed", 9))
    digest = bridge.version.digest
    optimizer.step()
    assert bridge.version.step == 6
    return digest


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [("fsdp2", "fsdp2", "adam"), ("fsdp2", "ddp", "sgd"), ("fsdp1", "fsdp2", "adam")],
)
def test_resuming_on_fewer_ranks_serves_the_saved_bits_and_nothing_before_them(
    first, second, kind, sidecar, tmp_path
):
    saved = run_job(3, train_and_save, first, kind, sidecar.address, tmp_path)
    resumed = run_job(2, resume, second, kind, sidecar.address, tmp_path)
    assert len({*saved, *resumed}) == 1
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3, 4, 5, 6, 5, 6]


def load_with_assign(setup, address):
    model, optimizer, _ = attached(setup, address)
    training.train(model, optimizer)
    model.load_state_dict({n: t.clone() for n, t in model.state_dict().items()}, assign=True)
    for _ in range(2):
        with pytest.raises(unstick.RefusedError, match="without assign=True"):
            model(toy.batch())
    with pytest.raises(unstick.RefusedError, match="without assign=True"):
        optimizer.step()


@pytest.mark.parametrize("setup", ["plain", "fsdp2"])
def test_an_optimizer_left_with_orphans_is_refused(setup, sidecar):
    run_job(2, load_with_assign, setup, sidecar.address)


def recomputation_and_entry_at_a_part(address):
    model = toy.Toy(recompute="reentrant")
    optimizer = training.adam(model)
    unstick.attach(model, optimizer, address=address)
    training.train(model, optimizer)
    expected = training.rounded(training.gathered(model), 1)
    assert training.same(model.embed(torch.arange(toy.WORDS)).detach(), expected["embed.weight"])

    toy.seen.clear()
    loss = model(toy.batch())
    in_forward = len(toy.seen)
    loss.backward()
    assert len(toy.seen) > in_forward
    training.assert_seen(expected)


def test_recomputation_parents_and_parts_all_see_the_served_bits(sidecar):
    run_job(None, recomputation_and_entry_at_a_part, sidecar.address)


class FusedLoss(torch.nn.Module):
    """Gathers its head's weight by itself, as TRL's and verl's fused losses do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 7, bias=False)

    def forward(self):
        return self.head.weight.full_tensor()


def head_in_a_unit_of_its_own(address):
    model, mesh = FusedLoss(), init_device_mesh("cpu", (2,))
    for module in (model.head, model):
        fully_shard(module, mesh=mesh, mp_policy=toy.BF16)
    unstick.attach(model, training.adam(model), address=address)
    weight = model()
    assert training.same(weight.detach(), training.served(address)["head.weight"].float())
    weight.sum().backward()
    assert model.head.weight.grad.full_tensor().equal(torch.ones(7, 3))


def test_a_parent_that_gathers_a_sharded_head_gets_the_served_bits(sidecar):
    run_job(2, head_in_a_unit_of_its_own, sidecar.address)


def keys_and_replicas(address):
    model = toy.ddp(toy.Toy())
    before = {name: (tensor.dtype, tensor.shape) for name, tensor in model.state_dict().items()}
    unstick.attach(model, training.adam(model), address=address)
    model(toy.batch(dist.get_rank())).backward()
    assert {n: (t.dtype, t.shape) for n, t in model.state_dict().items()} == before
    assert model.module.embed.weight is next(model.parameters())
    return {name: grad.numpy().tobytes() for name, grad in training.gradients(model).items()}


def test_state_dict_keys_stay_and_ddp_ranks_get_the_same_gradients(sidecar):
    first, second = run_job(2, keys_and_replicas, sidecar.address)
    assert first == second


def kept_router(setup, address):
    with pytest.raises(
        unstick.RefusedError, match=r"keep matches blocks.0.router.weight, but FSDP"
    ):
        attached(setup, address, keep=["*.router.weight"])


@pytest.mark.parametrize("setup", ["fsdp1", "fsdp2"])
def test_keeping_a_router_that_fsdp_casts_is_refused(setup, sidecar):
    run_job(2, kept_router, setup, sidecar.address)


def summoned(address):
    model, _, _ = attached("fsdp1", address)
    with model.summon_full_params(model), pytest.raises(unstick.RefusedError, match="summon"):
        model.module(toy.batch())
    assert_at(0, model)


def test_computing_with_summoned_masters_is_refused(sidecar):
    run_job(2, summoned, sidecar.address)


def detaching(setup, address):
    model, optimizer, bridge = attached(setup, address)
    training.train(model, optimizer)
    assert_at(1, model)
    bridge.close()
    training.train(model, optimizer)
    masters = training.gathered(model)
    if setup != "ddp":
        masters = training.rounded(masters, 0, "--mode", "nearest")
    training.assert_computes_with(model, masters)
    assert training.published_steps(address) == [0, 1]
    with pytest.raises(unstick.UnstickError, match="closed"):
        bridge.publish()
    unstick.attach(model, optimizer, address=address)
    assert_at(2, model)


@pytest.mark.parametrize("setup", SETUPS)
def test_closing_leaves_an_ordinary_model(setup, sidecar):
    run_job(2, detaching, setup, sidecar.address)


def copied(address):
    model, optimizer, _ = attached("plain", address)
    reference = copy.deepcopy(model)
    masters = training.gathered(model)
    training.train(model, optimizer)
    training.assert_computes_with(reference, masters)
    assert_at(1, model)


def test_a_reference_copy_does_not_follow_the_policy(sidecar):
    run_job(None, copied, sidecar.address)
