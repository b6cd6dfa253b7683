"""The sticking figures, against NumPy and against what is known of bf16."""

import contextlib
import sqlite3

import grpc
import numpy as np
import pytest

import unstick
from support import gpu, ranks
from support.sidecar import eventually, fails
from support.stats import alarm_names, alarms, call, stats
from support.sticking import History
from support.weights import BF16, fetch, masters, publish, publish_together
from unstick.v1 import stats_pb2

SHAPES = {
    "embed.weight": (301, 97),
    "layers.2.mlp.weight": (8, 67, 33),
    "layers.2.norm.weight": (97,),
    "layers.10.mlp.weight": (97, 211),
}


def walk(steps, shapes=SHAPES, size=3e-5):
    """Versions from a bf16 start. A third of the weights rest at each step."""
    random = np.random.default_rng(5)
    now = {name: masters(*shape).astype(BF16).astype(np.float32) for name, shape in shapes.items()}
    for step in steps:
        yield step, now
        now = {
            name: (w + random.normal(0, size, w.shape) * (random.random(w.shape) < 2 / 3)).astype(
                np.float32
            )
            for name, w in now.items()
        }


def publish_all(sidecar, versions, **options):
    with unstick.Publisher(sidecar.address, **options) as publisher:
        for step, tensors in versions:
            publisher.publish(tensors, step)


def current(sidecar, **request):
    (only,) = stats(sidecar, **request)
    return only


def assert_figures(figures, history, names):
    expected = history.figures(names)
    assert {name: getattr(figures, name) for name in expected} == pytest.approx(
        expected, rel=1e-9, abs=1e-9
    )
    sizes = {bucket.exponent: bucket.share for bucket in figures.update_size}
    assert sizes == pytest.approx(history.update_size(names))
    stuck = {one.exponent: one.stuck for one in figures.binades if one.HasField("stuck")}
    assert stuck == pytest.approx(history.stuck_by_binade(names))


@pytest.mark.parametrize(
    ("mode", "every"),
    [("stochastic", None), ("stochastic", 1), ("held", 50), ("nearest", 1000), ("fp16", 7)],
)
def test_every_figure_equals_numpy(serve, mode, every):
    sidecar = serve("--chunk-size", "4096", *(["--sample-every", str(every)] if every else []))
    versions = list(walk([3, 4, 5, 9]))
    others = {"count": np.arange(5), "router": masters(9), "frozen": masters(70).astype(BF16)}
    with_others = [(step, tensors | others) for step, tensors in versions]
    publish_all(sidecar, with_others, mode=mode, seed=11, keep=["router"])

    found = current(sidecar, detail="DETAIL_TENSORS")
    assert (found.base_version, found.sample_every) == (1, every or 8)
    history = History([versions[0], *versions[-2:]], mode, found.sample_every, seed=11)
    assert_figures(found.model, history, SHAPES)
    assert {part.name for part in found.tensors} == set(SHAPES)
    for part in found.tensors:
        assert_figures(part.sticking, history, [part.name])

    layers = current(sidecar, detail="DETAIL_LAYERS").layers
    assert [part.name for part in layers] == ["embed", "layers.2", "layers.10"]
    for part in layers:
        assert_figures(part.sticking, history, [n for n in SHAPES if n.startswith(part.name + ".")])


def test_no_sharding_changes_a_bit_of_the_figures(serve):
    head = serve("--chunk-size", "4096")
    member = serve("--join", head.address, "--chunk-size", "1024")
    cuts = {
        "whole": [ranks.whole],
        "replicas": [ranks.whole] * 2,
        "rows": [ranks.rows(rank, 3) for rank in range(3)],
        "columns": [ranks.columns(rank, 5) for rank in range(5)],
        "middle": [ranks.Cut(rank, 2, 1) for rank in range(2)],
        "flat": [ranks.Cut(rank, 4, None) for rank in range(4)],
        "hybrid": [ranks.rows(rank % 2, 2) for rank in range(4)],
    }
    found = {}
    for run, of_ranks in cuts.items():
        for step, tensors in walk(range(3)):
            parts = [{name: cut(w) for name, w in tensors.items()} for cut in of_ranks]
            publish_together(member if run in ("columns", "flat") else head, parts, step, run=run)
        version = current(member, run=run, detail="DETAIL_TENSORS")
        found[run] = version.model, list(version.tensors)
    assert found["whole"][0].update_delivered > 0
    assert found == dict.fromkeys(cuts, found["whole"])


@pytest.mark.filterwarnings("ignore:no tensor is float32")
def test_the_gpu_kernel_picks_the_same_sample(serve, double):
    found = []
    for device, card in [("cpu", None), ("cuda:0", 0)]:
        sidecar = serve("--device", device, "--chunk-size", "8192")
        for run, dtype in [("fp32", np.float32), ("bf16", BF16)]:
            with unstick.Publisher(sidecar.address, run=run) as publisher:
                for step, tensors in walk(range(3)):
                    placed = {n: gpu.place(w.astype(dtype), card) for n, w in tensors.items()}
                    publisher.publish(placed, step)
        found.append([current(sidecar, run=run).model for run in ("fp32", "bf16")])
    assert all(model.master_moved > 0.1 for model in found[0])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("weight", "times_too_small", "moves"),
    [(0.02, 122, 0.0041), (0.001, 7.6, 0.0655), (0.0001, 0.48, 1)],
)
def test_an_update_of_5e_7(serve, weight, times_too_small, moves):
    sidecar = serve("--sample-every", "1")
    start = np.full(400_000, weight, BF16).astype(np.float32)
    publish_all(sidecar, [(0, {"w": start}), (1, {"w": start + np.float32(5e-7)})])

    model = current(sidecar).model
    assert model.master_moved == 1
    assert model.changed == pytest.approx(moves, rel=0.1)
    assert model.stuck == pytest.approx(1 - model.changed)
    (size,) = model.update_size
    assert 2.0**size.exponent <= 1 / times_too_small < 2.0 ** (size.exponent + 1)
    registers = times_too_small < 1
    assert model.stuck_nearest == (0 if registers else 1)
    assert model.update_delivered_nearest == pytest.approx(1 if registers else 0, abs=0.05)
    assert abs(model.update_delivered - 1) < 4 * model.update_delivered_stderr < 0.11


@pytest.mark.parametrize("mode", ["stochastic", "held"])
def test_the_standard_error_is_the_spread_over_seeds(sidecar, mode):
    start = masters(65_536)
    end = start + np.random.default_rng(0).choice([-5e-7, 5e-7], start.size).astype(np.float32)
    models = []
    for seed in range(40):
        publish_all(sidecar, enumerate([{"w": start}, {"w": end}]), seed=seed, mode=mode, afresh=1)
        models.append(current(sidecar).model)
    scores = [(one.update_delivered - 1) / one.update_delivered_stderr for one in models]
    assert abs(np.mean(scores)) < 0.5
    assert 0.7 < np.std(scores) < 1.35
    if mode == "stochastic":  # Fresh draws flip a third of the weights, whatever the update.
        assert models[0].changed == pytest.approx(1 / 3, abs=0.01)
        assert models[0].update_delivered_stderr * (8192 / 65_536) ** 0.5 == pytest.approx(
            0.5, abs=0.1
        )


def test_the_worst_tensors_come_first(sidecar):
    start = {name: np.full(4000, 0.5, np.float32) for name in ("fine", "frozen", "stuck")}
    end = start | {"fine": start["fine"] + 0.25, "stuck": start["stuck"] + 1e-4}
    publish_all(sidecar, enumerate([start, end]), mode="nearest")
    names = [part.name for part in current(sidecar, detail="DETAIL_TENSORS").tensors]
    assert names == ["stuck", "fine", "frozen"]
    assert len(current(sidecar, detail="DETAIL_TENSORS", worst=2).tensors) == 2


def test_the_base_survives_a_crash_and_another_world_size(serve):
    crashing, steady = serve(), serve()
    versions = list(walk(range(3)))
    publish_all(steady, versions)
    publish(crashing, versions[0][1], 0)
    crashing.restart()
    for step, tensors in versions[1:]:
        halves = [{n: ranks.columns(r, 2)(w) for n, w in tensors.items()} for r in range(2)]
        publish_together(crashing, halves, step)

    first, second, third = stats(crashing, first=1)
    assert first.model == current(steady, first=1, last=1).model
    assert second.model.update_delivered == current(steady, first=2, last=2).model.update_delivered
    assert not second.model.HasField("stuck_last")
    assert third.model == current(steady).model


def test_a_step_published_again_restores_the_previous_sample(sidecar):
    versions = list(walk(range(3)))
    publish_all(sidecar, versions[:2])
    before = current(sidecar).model
    sidecar.restart()
    publish_all(sidecar, versions[1:])
    second, third = stats(sidecar, newest=2)
    assert second.model == before
    assert third.model.HasField("stuck_last")


def test_only_a_fresh_start_or_another_sample_takes_a_new_base(sidecar):
    versions = list(walk(range(7)))

    def base_after(step, *flags, **options):
        if flags:
            sidecar.flags = ("--device", "cpu", *flags)
            sidecar.restart()
        publish(sidecar, versions[step][1], step, **options)
        return current(sidecar).base_version

    assert base_after(0) == 1
    assert base_after(1, "--sample-every", "0") == 0
    model = current(sidecar).model
    assert (model.sampled, model.HasField("stuck"), model.HasField("on_grid")) == (0, False, True)
    assert base_after(2, "--lease", "60") == 1
    assert base_after(3, afresh=True) == 4
    assert base_after(4) == 4
    assert base_after(5, "--sample-every", "3") == 6


def test_a_whole_model_sample_crosses_to_the_coordinator_in_parts(serve):
    head = serve("--sample-every", "1", command="coordinator")
    member = serve("--join", head.address)
    start = masters(4_500_000)
    end = start.copy()
    end[-1000:] += 1
    publish(member, {"w": start}, 0)
    head.restart()
    eventually(lambda: head.json("status")["members"])  # A publisher waits only briefly for that.
    publish(member, {"w": end}, 1)
    found = current(head)
    assert (found.base_version, found.model.sampled) == (1, start.size)
    assert found.model.master_moved == 1000 / start.size


def test_totals_are_kept_and_detail_is_thinned(sidecar):
    publish_all(sidecar, walk(range(1100), {"w": (64,)}))
    first = call(sidecar, "GetStats", first=1, detail="DETAIL_TENSORS", brief=True)
    rest = call(sidecar, "GetStats", first=first.next, last=first.last, detail="DETAIL_TENSORS")
    versions = [*first.versions, *rest.versions]
    assert rest.next == 0
    assert [one.version.number for one in versions] == list(range(1, 1101))
    assert all(one.model.HasField("update_delivered") for one in versions[1:])
    detailed = [one.version.number for one in versions if one.tensors]
    assert all(one.thinned != bool(one.tensors) for one in versions)
    assert detailed[-32:] == list(range(1069, 1101))
    assert detailed[0] <= 64
    assert len(detailed) < 130

    spaced = [one.version.number for one in stats(sidecar, first=1, points=10)]
    assert spaced == list(range(110, 1101, 110))
    assert versions[-1].stages.commit > 0


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"first": 3}, "has no version 3: it is at version 1"),
        ({"first": 2, "last": 1}, "is empty"),
        ({"first": 1, "newest": 1}, "not both"),
        ({"run": "other"}, "has no versions"),
        ({"detail": 9}, "detail 9 is not known"),
    ],
)
def test_a_bad_request_names_its_cause(sidecar, request_, message):
    publish(sidecar, {"w": masters(9)})
    with pytest.raises(grpc.RpcError, match=message):
        stats(sidecar, **request_)


def test_a_ledger_from_before_the_statistics_opens(sidecar):
    versions = list(walk(range(3)))
    publish_all(sidecar, versions[:2])
    exact = current(sidecar).model
    sidecar.stop()
    for path in sidecar.directory.glob("statistics.sqlite*"):
        path.unlink()
    sidecar.start()
    assert current(sidecar).model == stats_pb2.Sticking(
        weights=exact.weights, changed=exact.changed, on_grid=exact.on_grid
    )
    publish_all(sidecar, versions[2:])
    assert current(sidecar).base_version == 3


def test_a_failure_of_the_statistics_refuses_no_version(sidecar):
    versions = list(walk(range(3)))
    publish_all(sidecar, versions[:1])
    with contextlib.closing(sqlite3.connect(sidecar.directory / "statistics.sqlite")) as file:
        file.execute(
            "CREATE TRIGGER no BEFORE INSERT ON records BEGIN SELECT raise(FAIL, 'no room'); END"
        )
        assert publish(sidecar, versions[1][1], 1).number == 2
        assert alarm_names(sidecar) == ["statistics_failing"]
        assert "no room" in alarms(sidecar).alarms[0].seen
        file.execute("DROP TRIGGER no")
    publish_all(sidecar, versions[2:])
    assert alarm_names(sidecar) == []


def test_a_damaged_record_is_an_alarm_and_hides_no_other(sidecar):
    for step in range(5):
        publish(sidecar, {"w": masters(99)}, step, run="frozen")
    publish(sidecar, {"w": masters(99)})
    with contextlib.closing(sqlite3.connect(sidecar.directory / "statistics.sqlite")) as file, file:
        file.execute("UPDATE records SET record = x'ff' WHERE run = 'default' AND kind = 1")
    assert alarm_names(sidecar) == ["statistics_failing", "masters_frozen"]


def test_statistics_that_are_held_up_hold_up_no_load(sidecar):
    publish(sidecar, {"w": masters(99)})
    with contextlib.closing(sqlite3.connect(sidecar.directory / "statistics.sqlite")) as file:
        alarms(sidecar)
        file.execute("BEGIN IMMEDIATE")
        # Each step waits this long for its figures, and all must come before SQLite gives up.
        with unstick.Publisher(sidecar.address, timeout=0.02) as publisher:
            for step in range(2, 7):
                assert publisher.publish({"w": masters(99, seed=step)}, step) == step
        assert fetch(sidecar)
    (last,) = stats(sidecar)
    assert (last.model.weights, last.model.sampled) == (99, 0)


def test_a_newer_or_damaged_file_is_refused(sidecar):
    sidecar.stop()
    path = sidecar.directory / "statistics.sqlite"
    words = ["serve", "--listen", sidecar.address, "--state-dir", sidecar.directory]
    with contextlib.closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version = 2")
    assert "have format 2" in fails(*words, "--device", "cpu")
    path.write_bytes(b"not a database" * 100)
    assert "only past figures are lost" in fails(*words, "--device", "cpu")
