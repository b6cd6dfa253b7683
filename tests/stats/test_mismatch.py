"""The mismatch figures against NumPy, and their alarm, through a real sidecar."""

import contextlib
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch

import unstick
from support import stats
from support.sidecar import ROOT

NAN, INF = math.nan, math.inf


class Run(contextlib.ExitStack):
    def __init__(self, sidecar, name="default", **options):
        super().__init__()
        self.client = self.enter_context(unstick.Client(sidecar.address, run=name, timeout=60))
        self._publisher = self.enter_context(
            unstick.Publisher(sidecar.address, run=name, **options)
        )
        self.version = 0

    def publish(self, count=1):
        for _ in range(count):
            random = np.random.default_rng(self.version)
            names = ("layers.0.up", "layers.0.down", "layers.1.up")
            masters = {name: random.normal(0, 0.02, 500).astype("f4") for name in names}
            self.version = self._publisher.publish(masters, step=10 * self.version)

    def report(self, trainer, rollout, lag=0, **options):
        versions = {"trainer_version": self.version}
        versions["rollout_version"] = None if lag is None else self.version - lag
        self.client.report_mismatch(trainer, rollout, **versions | options)

    def step(self, trainer, rollout, **options):
        """The names of the alarms, after one more version with this report."""
        self.publish()
        self.report(trainer, rollout, **options)
        return self.alarms()

    def alarms(self):
        return [alarm.name for alarm in self.client.alarms()]

    def notes(self):
        return [note.name for note in self.client.notes()]

    def mismatch(self, group="mismatch/", **options):
        figures = self.client.stats(self.version, **options).items()
        return {key.removeprefix(group): value for key, value in figures if key.startswith(group)}


@pytest.fixture
def run(sidecar):
    with Run(sidecar) as run:
        run.publish()
        yield run


def noisy(seed, shape, spread):
    random = np.random.default_rng(seed)
    rollout = -random.exponential(2, shape).astype("f4")
    return rollout + random.normal(0, spread, shape).astype("f4"), rollout


def expected(trainer, rollout, mask):
    counts = mask & np.isfinite(trainer) & np.isfinite(rollout)
    a, b = trainer[counts].astype("f8"), rollout[counts].astype("f8")
    d = a - b
    c = np.minimum(np.exp(d), 2)
    lengths = counts.sum(1)
    figures = {
        "tokens": len(d),
        "non_finite": mask.sum() - len(d),
        "sequences": np.count_nonzero(lengths),
        "k1": np.mean(-d),
        "k3": np.mean(np.exp(d) - d - 1),
        "multiplicative_error": np.mean(np.exp(abs(d))),
        "probability_gap": np.mean(abs(np.exp(a) - np.exp(b))),
        "effective_sample_size": c.mean() ** 2 / np.mean(c**2),
        "chi_square": np.mean(np.exp(2 * d.clip(-20, 20))) - 1,
        "log_probability_gap_mean": np.mean(abs(d)),
        "log_probability_gap_max": np.max(abs(d)),
    }
    sums = np.array([part.sum() for part in np.split(d, lengths.cumsum()[:-1])])
    for least in (1 << i for i in range(24)):
        if len(alike := sums[(least <= lengths) & (lengths < 2 * least)]):
            key = f"sequence_log_ratio/{least}/"
            figures[key + "sequences"] = len(alike)
            figures[key + "mean"] = alike.mean()
            figures[key + "rms"] = np.sqrt(np.mean(alike**2))
    figures = {name: pytest.approx(value, rel=1e-9) for name, value in figures.items()}
    return figures | {"log_probability_gap_p99": pytest.approx(np.quantile(abs(d), 0.99), rel=0.02)}


@pytest.mark.parametrize("spread", [1e-3, 0.3, 8])
def test_many_ranks_give_the_figures_of_the_pooled_tokens(serve, sidecar, run, spread):
    trainer, rollout = noisy(1, (120, 400), spread)
    mask = np.arange(400) < np.geomspace(1, 400, 120)[:, None]
    mask[:, 7] = mask[3] = False
    trainer[90, 2], rollout[91, :3], rollout[92, 7], trainer[0] = NAN, -INF, NAN, INF
    member = serve("--join", sidecar.address)

    def report(rank, rows):
        with unstick.Client((sidecar, member)[rank % 2].address) as client:
            client.report_mismatch(
                trainer[rows],
                rollout[rows],
                mask=mask[rows],
                temperature=0.7,
                trainer_version=1,
                rollout_version=1,
            )

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(report, range(5), np.split(np.arange(120), [1, 30, 31, 100])))
    rest = {"version": 1, "reports": 5, "temperature": 0.7}
    assert run.mismatch(histograms=True) == expected(trainer, rollout, mask) | rest
    with unstick.Client(member.address) as relayed:
        assert relayed.stats()["mismatch/k3"] == run.mismatch()["k3"]


def test_tensors_arrays_and_ragged_lists_give_the_same(run):
    trainer, rollout = (x.astype(ml_dtypes.bfloat16) for x in noisy(2, (3, 6), 0.5))
    a, b = (torch.tensor(x.astype("f4")) for x in (trainer, rollout))
    mask = np.arange(6) < np.array([[6], [0], [2]])

    def ragged(padded):
        return [row[: kept.sum()] for row, kept in zip(padded, mask, strict=True)]

    found = []
    for *sides, given_mask in [
        (trainer, rollout, mask),
        (a.bfloat16().requires_grad_(), b.double().T.contiguous().T, torch.tensor(mask).long()),
        (ragged(a.tolist()), ragged(b), None),
        (a, ragged(b.tolist()), mask.tolist()),
        (torch.nested.nested_tensor(ragged(a), layout=torch.jagged), ragged(rollout), None),
    ]:
        run.step(*sides, mask=given_mask)
        found.append(run.mismatch(histograms=True) | {"version": 0})
    assert found == [found[0]] * len(found)
    assert found[0]["k3"] == expected(trainer, rollout, mask)["k3"]

    run.step([-1, None, -2], np.array([-1.5, -1, -1e300]))
    assert [run.mismatch()[name] for name in ("tokens", "non_finite", "k1")] == [1, 2, -0.5]


def test_figures_are_finite_whatever_comes_in(run):
    for pair in [(999, -999), (-999, 999), (999, 999), (-999, 0), (0, -1e-45), (0, 0)]:
        run.step(*([value] * 300 for value in pair))
        figures = run.mismatch(histograms=True)
        assert all(map(math.isfinite, figures.values())), pair
        assert figures["effective_sample_size"] == pytest.approx(1)
        assert figures["log_probability_gap_p99"] <= figures["log_probability_gap_max"]
    run.step([NAN], [-1])
    counts = {"reports": 1, "sequences": 0, "tokens": 0, "non_finite": 1}
    assert run.mismatch() == counts | {"version": run.version, "temperature": 1}
    run.step([], [])
    assert run.mismatch() == {}


@pytest.mark.parametrize("stand_in", [-9999, -1e9, float(np.finfo("f4").min), 9999])
def test_what_stands_in_for_an_infinity_is_counted_apart(run, stand_in):
    trainer, rollout = noisy(7, (1, 1000), 0.01)
    figures = expected(trainer, rollout, np.arange(1000)[None] >= 2)
    trainer[0, 0] = rollout[0, 1] = stand_in
    run.report(trainer, rollout)
    found = run.mismatch()
    assert (found["tokens"], found["non_finite"], found["k3"]) == (998, 2, figures["k3"])


def test_lags_are_kept_apart_and_bounded(sidecar, run):
    run.publish(39)
    gaps = np.array([[1], [2], [3], [4], [5], [6], [7]])
    run.report(-gaps, 0 * gaps, trainer_version=39, rollout_version=[None, 39, 38, 40, 39, 1, 7])
    run.report([-4], [0], trainer_version=39, rollout_version=38, temperature=2)
    (version,) = stats.stats(sidecar, first=39, last=39)
    found = [(one.lag if one.HasField("lag") else None, one.k1) for one in version.mismatch]
    assert found == [(-1, 4), (0, 3.5), (1, 3.5), (32, 6.5), (None, 1)]
    assert [one.HasField("temperature") for one in version.mismatch[1:3]] == [True, False]
    flat = run.client.stats()
    assert [flat[f"mismatch/{lag}k1"] for lag in ("lag_-1/", "", "lag_unknown/")] == [4, 3.5, 1]


def test_a_retry_counts_once_also_when_split_and_after_a_restart(sidecar, run):
    trainer, rollout = noisy(3, (3, 400_000), 0.1)
    run.report(trainer, rollout, report_id="a")
    before = run.mismatch(histograms=True)
    rest = {"version": 1, "reports": 2, "temperature": 1}
    assert before == expected(trainer, rollout, np.ones_like(trainer, bool)) | rest

    sidecar.restart()
    run.report(trainer, rollout, report_id="a")
    with unstick.Client(sidecar.address) as client:
        assert client.stats(histograms=True)["mismatch/tokens"] == before["tokens"]
        for report_id in ("b", None, None):
            client.report_mismatch(
                [-1], [-1], trainer_version=1, rollout_version=1, report_id=report_id
            )
        assert client.stats()["mismatch/reports"] == 5


def test_bad_reports_are_refused_with_the_cause(sidecar, run):
    good = {"trainer": [[-1, -1], [-1, -1]], "rollout": [[-1, -1], [-1, -1]]}
    for changes, cause in [
        ({"rollout": [[-1, -1]]}, "has 2 sequences, but rollout_log_probs 1"),
        ({"rollout": [[-1, -1], [-1]]}, "sequence 1 has 2 tokens in trainer_log_probs, but 1"),
        ({"rollout": [[-1, -1], [-1]], "mask": [[1, 1], [0, 1]]}, "1 in rollout_log_probs and 2"),
        ({"mask": [[1], [1]]}, "and 1 in mask"),
        ({"mask": [[1, 0.5], [1, 1]]}, "only 0 and 1, not 0.5"),
        ({"trainer": np.zeros((2, 2, 9))}, "1 or 2 dimensions"),
        ({"trainer": [[[-1], [-1]], [[-1], [-1]]]}, "one number for each token"),
        ({"trainer": [["a", "b"], ["c", "d"]]}, "cannot be read as real numbers"),
        ({"trainer": torch.zeros(2, 2, device="meta")}, "cannot be read as real numbers"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"trainer_version": 0}, "trainer_version must be a whole number from 1"),
        ({"rollout_version": [1]}, "1 entries for 2 sequences"),
        ({"rollout_version": "1"}, "rollout_version must be a whole number"),
    ]:
        with pytest.raises(unstick.RefusedError, match=cause):
            run.report(**good | changes)
    with pytest.raises(unstick.NotFoundError, match="the trainer's version 2 does not exist"):
        run.report(**good, trainer_version=2)
    with pytest.raises(unstick.NotFoundError, match="the rollout's version 5 does not exist"):
        run.report(**good, rollout_version=[1, 5])

    good = {"trainer_version": 1, "rollout_versions": [1], "temperature": 1, "lengths": [1, 1]}
    good |= {"trainer_log_probs": [-1, -1], "rollout_log_probs": [-1, -1]}
    for changes, cause in [
        ({"lengths": [2**32 - 1, 3]}, "add up to 4294967298, but each side has 2"),
        ({"rollout_log_probs": [-1]}, "2 log-probabilities of the trainer, but 1"),
        ({"rollout_versions": []}, "0 rollout versions for 2 sequences"),
        ({"temperature": NAN}, "temperature must be above 0"),
        ({"trainer_version": 0}, "must be 1 or more"),
        ({"run": "other"}, "other|does not exist"),
    ]:
        with pytest.raises(grpc.RpcError, match=cause):
            stats.call(sidecar, "ReportMismatch", **good | changes)
    assert run.mismatch() == {}
    answers = [stats.call(sidecar, "ReportMismatch", **good, id=id) for id in ("", "", "a", "a")]
    assert [answer.repeated for answer in answers] == [False, False, False, True]
    assert {answer.mismatch[0].tokens for answer in answers} == {2}
    assert run.mismatch()["tokens"] == 6


def test_the_queries_give_plain_numbers(sidecar, run):
    run.publish(2)
    run.report([-1], [-2])
    run.publish()
    flat = run.client.stats(prefix="u/", histograms=True)
    assert {type(value) for value in flat.values()} == {int, float}
    json.dumps(flat, allow_nan=False)
    (raw,) = stats.stats(sidecar)
    assert (flat["u/version"], flat["u/step"], flat["u/mismatch/version"]) == (4, 30, 3)
    assert flat["u/model/update_delivered"] == raw.model.update_delivered
    assert flat["u/stages/round"] == raw.stages.round
    binade = raw.model.binades[0]
    assert flat[f"u/model/binades/{binade.exponent}/share"] == binade.share

    history = run.client.stats_range()
    assert [(one["version"], "mismatch/k1" in one) for one in history] == [
        (version, version == 3) for version in (1, 2, 3, 4)
    ]
    assert "model/update_delivered" not in history[0]
    assert run.client.stats_range(2, 3) == history[1:3] == [run.client.stats(n) for n in (2, 3)]
    layers = run.client.layer_stats()
    assert {name: one["weights"] for name, one in layers.items()} == {
        "layers.0": 1000,
        "layers.1": 500,
    }
    tensors = run.client.tensor_stats()
    assert len(tensors) == 3
    assert run.client.tensor_stats(worst=1) == dict([next(iter(tensors.items()))])
    with pytest.raises(unstick.NotFoundError):
        run.client.stats(5)


BAD, WELL = noisy(4, 1000, 0.3), noisy(5, 1000, 0.01)
ALARM = ["policy_mismatch"]


def test_the_alarm_needs_versions_in_a_row_and_ends_with_the_fault(sidecar, run):
    assert [run.step(*one) for one in (BAD, BAD, WELL, BAD, BAD)] == [[]] * 5
    assert run.notes() == ALARM
    run.publish(5)  # Versions without a report break no row.
    assert run.step(*BAD) == ALARM
    (alarm,) = run.client.alarms()
    assert f"k3 is {run.mismatch()['k3']:.4g} (--alarm-k3 0.01)" in alarm.seen
    assert "temperature" in alarm.cause
    assert "processed_logprobs" in alarm.fix
    sidecar.restart()
    with Run(sidecar) as again:
        assert again.alarms() == ALARM
        again.version = run.version
        assert (again.step(*WELL), again.notes()) == ([], [])


def test_starting_afresh_ends_the_alarm(sidecar, run):
    assert [run.step(*BAD) for _ in range(3)][-1] == ALARM
    with unstick.Publisher(sidecar.address, afresh=True, mode="fp16") as publisher:
        publisher.publish({"w": np.float32([0.3])}, 0)
    assert run.alarms() == ["run_taken_over"]  # The first publisher is still there.


def test_what_only_looks_like_a_mismatch_raises_nothing(run):
    trainer, rollout = noisy(6, 100_000, 0.01)
    trainer[17] += 8
    for _ in range(4):
        assert run.step(trainer, rollout) == []
        assert run.mismatch()["k3"] > 1e-2
    for _ in range(4):
        assert run.step(BAD[0][:20], BAD[1][:20]) == []
        run.report(*BAD, lag=1)
        run.report(*BAD, lag=None)
    assert (run.alarms(), run.notes()) == ([], [])

    # One token in 500 is no outlier.
    trainer[::500] += 6
    assert [run.step(trainer, rollout) for _ in range(3)][-1] == ALARM


def with_k3(k3, tokens=200):
    """Both sides' log-probabilities."""
    trainer, rollout = noisy(8, tokens, 1)
    d = trainer - rollout
    return rollout + d * np.sqrt(2 * k3 / np.mean(d**2)), rollout


@pytest.mark.parametrize(
    ("arm", "first_alarm"),
    [("held-1", None), ("stochastic-3", None), ("fp16-1", None), ("rollouts-only-1", 6)],
)
def test_the_gaps_that_the_study_measured(sidecar, arm, first_alarm):
    steps = json.loads((ROOT / f"bench/study/results/bf16/{arm}.json").read_text())["steps"]
    with Run(sidecar, mode="fp16" if "fp16" in arm else "stochastic") as run:
        alarmed = (one["step"] for one in steps if run.step(*with_k3(one["k3"])))
        assert next(alarmed, None) == first_alarm


def test_a_gap_that_grows_is_found_below_the_fixed_limits(sidecar, run):
    assert not any(run.step(*with_k3(k3)) for k3 in [1.1e-3] * 3 + [3e-3] * 9)
    assert run.notes() == []
    sidecar.restart()
    with Run(sidecar) as again:
        again.version = run.version
        assert [again.step(*with_k3(6e-3)) for _ in range(3)] == [[], [], ALARM]
        (alarm,) = again.client.alarms()
    assert re.search(r"tokens: k3 has grown to 0.00[56]\d* from 0.001\d* in the first", alarm.seen)
    assert "drifted apart" in alarm.cause

    # Another training has a level of its own.
    with Run(sidecar) as other:
        assert not any(other.step(*with_k3(6e-3)) for _ in range(7))


def test_growth_from_next_to_nothing_is_no_fault_and_its_limit_is_a_setting(serve, run):
    assert not any(run.step(*with_k3(k3)) for k3 in [0] * 3 + [8e-4] * 4)
    with Run(serve("--alarm-k3-growth", "9")) as lenient:
        assert not any(lenient.step(*with_k3(k3)) for k3 in [1e-3] * 3 + [6e-3] * 4)


@pytest.mark.parametrize(("mode", "found"), [("stochastic", []), ("fp16", ALARM)])
def test_the_noise_of_bf16_is_a_fault_in_fp16(sidecar, mode, found):
    with Run(sidecar, mode=mode) as run:
        assert [run.step(*with_k3(2e-3)) for _ in range(3)][-1] == found


def test_a_run_that_stays_on_one_version(run):
    for _ in range(11):
        run.report(*BAD)
    assert (run.alarms(), run.notes()) == ([], ALARM)
    run.report(*BAD)
    assert run.alarms() == ALARM
    run.report(*WELL)
    assert run.alarms() == []

    # In a run that was well, as many reports are only many ranks.
    run.step(*WELL)
    run.publish()
    for _ in range(12):
        run.report(*BAD)
    assert (run.alarms(), run.notes()) == ([], ALARM)


@pytest.mark.parametrize(("every", "patience"), [(1, 20), (10, 30)])
def test_the_alarm_becomes_a_note_once_reports_have_stopped(run, every, patience):
    for _ in range(3):
        run.publish(every)
        run.report(*BAD)
    run.publish(patience)
    assert run.alarms() == ALARM
    run.publish()
    assert run.alarms() == []
    assert f"{patience + 1} versions since have no report" in run.client.notes()[0].seen


def test_each_limit_is_a_setting(serve):
    lenient = {"k1": 9, "k3": 9, "multiplicative-error": 9, "probability-gap": 1}
    lenient |= {"effective-sample-size": 0.01, "chi-square": 9}
    strict = {"k1": 0.1, "k3": 0.01, "multiplicative-error": 1.1, "probability-gap": 0.01}
    strict |= {"effective-sample-size": 0.99, "chi-square": 0.1}
    for limits in (lenient, strict):
        flags = [f"--alarm-{name}={value}" for name, value in limits.items()]
        with Run(serve("--alarm-versions", "1", *flags)) as run:
            run.step(BAD[0] + 0.2, BAD[1])
            seen = "".join(alarm.seen for alarm in run.client.alarms())
        named = [name for name, value in limits.items() if f"(--alarm-{name} {value})" in seen]
        assert named == ([] if limits is lenient else list(strict))


def test_log_probabilities_that_are_mostly_not_finite(sidecar):
    trainer = np.full(1000, -1.0)
    with Run(sidecar) as run:
        for lost, expected in [(20, []), (900, ["policy_mismatch"]), (1000, ["policy_mismatch"])]:
            rollout = np.where(np.arange(1000) < lost, -INF, trainer)
            assert [run.step(trainer, rollout) for _ in range(3)][-1] == expected
        (alarm,) = run.client.alarms()
        assert re.search("1,?000 tokens: for 1,?000 tokens, one is NaN or infinite", alarm.seen)


def test_a_mismatch_that_comes_and_goes_is_noted_and_one_that_was_mended_is_not(sidecar):
    trainer = np.full(1000, -2.0)
    for name, gaps, noted in [("flickers", [1, 1, 0] * 3, True), ("mended", [1] * 8 + [0], False)]:
        with Run(sidecar, name) as run:
            for gap in gaps:
                run.step(trainer, trainer + gap)
            assert run.alarms() == []
            seen = [note.seen for note in run.client.notes() if note.name == "policy_mismatch"]
            assert ["disagreed in 6 of the last 9 versions" in one for one in seen] == [
                True
            ] * noted
