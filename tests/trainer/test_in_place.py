"""On the CPU, `attach` moves the masters to where the sidecar reads them, and nobody can tell."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import unstick
from support import contract
from support.weights import fetch, same
from unstick import _native


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
    return model


@pytest.fixture
def train(model, sidecar, monkeypatch):
    """Takes a step, checks the version, and says whether the masters were copied to the ring."""
    copies, gather = [], _native.gather
    monkeypatch.setattr(_native, "gather", lambda *all: (copies.append(1), gather(*all)))

    def step(bridge, optimizer):
        model(torch.ones(2, 64)).float().square().mean().backward()
        model.seen += 1
        copies.clear()
        optimizer.step()
        tick, served = bridge.version.step, fetch(sidecar)
        for name, master in model.named_parameters():
            assert same(
                served[name], contract.stochastic(master.detach().clone().numpy(), name, tick=tick)
            )
        assert served["seen"] == model.seen.item()
        return bool(copies)

    def attached():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        bridge = unstick.attach(model, optimizer, address=sidecar.address)
        return bridge, lambda: step(bridge, optimizer)

    return attached


def shared_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("unstick-masters")


def test_nothing_is_copied_and_views_stay_views(model, train):
    weight, at_first = model[0].weight, shared_mappings()
    state, row, before = model.state_dict(), weight.detach()[3], weight.detach().clone()
    bridge, step = train()
    with bridge:
        assert torch.equal(weight, before)
        assert [step(), step()] == [False, False]
    assert not torch.equal(weight, before)
    assert torch.equal(state["0.weight"], weight)
    assert torch.equal(row, weight[3])
    assert shared_mappings() == at_first


def test_memory_whose_address_numpy_has_stays_where_it_is(model, train):
    array = model[0].weight.detach().numpy()
    bridge, step = train()
    with bridge:
        assert step()
    assert torch.equal(torch.from_numpy(array), model[0].weight)


def test_an_array_that_is_made_later_outlasts_the_bridge(model, train):
    bridge, step = train()
    with bridge:
        array = model[0].weight.detach().numpy()
        assert not step()
    del bridge, step
    with torch.no_grad():
        model[0].weight.fill_(7)
    assert (array == 7).all()


def test_a_master_that_gets_other_memory_is_still_served(model, train):
    bridge, step = train()
    with bridge:
        assert not step()
        model[1].weight.data = model[1].weight.data * 2
        assert [step(), step()] == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("from_another_thread", [False, True])
def test_a_forked_child_has_masters_of_its_own(model, train, from_another_thread):
    def fork():
        if (child := os.fork()) == 0:
            model[0].weight.detach().zero_()
            os._exit(0)
        os.waitpid(child, 0)

    bridge, step = train()
    with bridge, ThreadPoolExecutor() as pool:
        assert not step()
        version, before = bridge.forward_version, model[0].weight.detach().clone()
        pool.submit(fork).result() if from_another_thread else fork()
        assert torch.equal(model[0].weight, before)
        model(torch.ones(2, 64))
        assert bridge.forward_version == version
        assert step()
