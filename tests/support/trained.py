"""A family's tiny model under `attach`, and the checks that an engine's rank has taken it."""

import contextlib
import json
import types
from unittest import mock

import torch

import unstick
from support import families
from support.sidecar import succeeds
from unstick.engines.worker import Worker


def group(rank, size):
    """Stands in for an engine's process group, as far as building a model needs one."""
    return types.SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        local_rank=rank,
        world_size=size,
        ranks=list(range(size)),
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device=torch.device("cpu"),
        device_group=types.SimpleNamespace(rank=lambda: rank, size=lambda: size),
        cpu_group=None,
        device_communicator=None,
    )


class Trained(contextlib.ExitStack):
    """`start` is the folder that an engine starts from, and `wide` the same in bf16."""

    def __init__(self, family, sidecar, folder, format="bf16", **changes):
        super().__init__()
        changes |= families.FOR_FP8[family] if format == "fp8" else {}
        self.family, self.sidecar, self._folder = family, sidecar, folder
        self.start = self.wide = families.save(family, folder / "start", torch.bfloat16, **changes)
        self.model = families.class_of(family).from_pretrained(self.start, dtype=torch.float32)
        # Beside SGLang, transformers leaves DeepSeek's rotary angles uninitialized.
        fresh, saved = (
            dict(families.build(family, **changes).named_buffers()),
            self.model.state_dict(),
        )
        for name, buffer in self.model.named_buffers():
            if name not in saved:
                buffer.copy_(fresh[name])
        if format == "fp8":
            self.start = folder / "fp8"
            succeeds("round", self.wide, self.start, "--format", "fp8", "--step", 0)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.bridge = self.enter_context(
            unstick.attach(self.model, self._optimizer, address=sidecar.address, format=format)
        )
        self.client = self.enter_context(unstick.Client(sidecar.address))

    def step(self):
        families.train(self.model, self._optimizer, self.family, 1)
        return self.bridge.version

    def deliver(self):
        """The status of the one engine, once it serves another step."""
        (status,) = self.client.wait_for_engines(self.step(), timeout=60)
        return status

    def pull(self):
        self.sidecar.cli("pull", folder := self._folder / f"pulled-{self.bridge.version}")
        return folder

    def order(self, worker, action, **fields):
        """What the rank reports to the sidecar."""
        order = {"action": action, "address": self.sidecar.address, "name": "engine"}
        reports, send = [], unstick.Subscriber.report

        def report(subscriber, request, **said):
            send(subscriber, request, **said)
            reports.append(said)

        with mock.patch.object(unstick.Subscriber, "report", report):
            reply = worker.obey(json.dumps(order | {"version": self.bridge.version} | fields))
        assert len(reports) == 1, reply
        return reports[0]

    def check_two_updates(self, make_rank, size):
        """make_rank(folder, number) is one of `size`. Each ends as a fresh load would."""
        ranks = [make_rank(self.start, number) for number in range(size)]
        workers = [self.worker(rank.engine) for rank in ranks]
        for _ in range(2):
            version, reports = self.step(), []
            for rank, worker in zip(ranks, workers, strict=True):
                with rank.posing():
                    reports.append(report := self.order(worker, "load"))
                assert (report["error"], report["unfilled"], report["version"]) == (
                    "",
                    [],
                    version,
                ), report
            assert not (
                unmatched := set.intersection(*(set(one["unmatched"]) for one in reports))
            ), unmatched
        pulled = self.pull()
        for number, rank in enumerate(ranks):
            assert not (wrong := differences(rank.engine, make_rank(pulled, number).engine)), wrong
            fetched, held = self.bytes_fetched(number) / 2, bytes_held(rank.engine)
            assert fetched <= 1.1 * held, (fetched, held)
        return reports

    def worker(self, engine):
        self.callback((worker := Worker(engine)).close)
        return worker

    def bytes_fetched(self, rank):
        subscribers = self.client.status().subscribers
        return next(
            one.bytes_delivered for one in subscribers if (one.name, one.rank) == ("engine", rank)
        )


def _plain(tensor):
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def differences(engine, fresh):
    """Of all the tensors that their modules hold, also those that post-processing makes."""
    ours, theirs = engine.tensors(), fresh.tensors()
    return [name for name in theirs if not torch.equal(*map(_plain, (ours[name], theirs[name])))]


def bytes_held(engine):
    return sum(
        p.nbytes for name, p in engine.model.named_parameters() if not engine.is_derived(name)
    )
