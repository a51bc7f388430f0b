"""Verdicts on pairs of runs whose true multiplier is known."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.ladders import rates
from lmexp.scaling import Point, Results, study_of
from lmexp.scaling.tuning import Tuning, rates_to_try, tuned
from tests.scaling.simulated import pairs


@pytest.fixture
def draw():
    return np.random.default_rng(0)


def report(draw, idea, **known):
    return study_of(Results(pairs("baseline", draw) + idea, **known), refits=10).reports[1]


@pytest.mark.parametrize(
    ("multiplier", "verdict", "value", "size_trend", "length_trend"),
    [
        (lambda size, tokens: 1, "within noise", 1, "none found", "none found"),
        (lambda size, tokens: 1.1, "better", 1.1, "none found", "none found"),
        (lambda size, tokens: 2, "better", 2, "none found", "none found"),
        (lambda size, tokens: 0.7, "worse", 0.7, "none found", "none found"),
        (lambda size, tokens: 1.3 * (size / 5e4) ** -0.35, "worse", 0.8, "shrinks", "none found"),
        (lambda size, tokens: (size / 2e5) ** -0.2, "a gain that shrinks with size", 1, "shrinks", "none found"),
        (lambda size, tokens: (size / 5e4) ** 0.3, "better", 1.52, "grows", "none found"),
        (lambda size, tokens: (tokens / size / 20) ** -0.2, "within noise", 1, "none found", "shrinks"),
        (lambda size, tokens: (tokens / 4e6) ** -0.15, "within noise", 1, "none found", "shrinks"),
    ],
)
def test_size_is_told_from_length(draw, multiplier, verdict, value, size_trend, length_trend):
    found = report(draw, pairs("idea", draw, multiplier))
    assert (found["verdict"], found["size_trend"], found["length_trend"]) == (verdict, size_trend, length_trend)
    assert found["interval"][0] < value < found["interval"][1]
    assert found["compute_multiplier"] == pytest.approx(value, rel=0.03)


def test_on_straight_curves_the_interval_is_students_on_the_pairs(draw):
    luck, gaps, slope = draw.normal(0, 0.05, 6), draw.normal(0.01, 0.004, 6), 0.2
    points = [
        Point(name, 1e5, tokens, 9 * tokens**-slope * np.exp(luck[seed] - lead * gaps[seed]), tokens * cost, seed, 0)
        for name, lead, cost in (("baseline", 0, 1), ("idea", 1, 1.02))
        for seed in range(6)
        for tokens in (1, 2, 4)
    ]
    _, found = study_of(Results(points)).reports
    low, high = stats.ttest_1samp(gaps / slope - np.log(1.02), 0).confidence_interval()
    half = np.hypot((high - low) / 2, stats.norm.ppf(0.975) * 0.15 * gaps.mean() / slope)  # the slope's 15%
    assert found["interval"] == pytest.approx(np.exp((low + high) / 2 + np.array([-half, half])), rel=1e-5)
    assert found["size_trend"] == "not measured" and found["alpha"] is None


def test_a_variant_that_only_costs_more(draw):
    baseline = pairs("baseline", draw)
    twice = [each._replace(variant="twice", flops=2 * each.flops) for each in baseline]
    _, found = study_of(Results(baseline + twice), refits=10).reports
    assert (found["verdict"], found["compute_multiplier"]) == ("worse", pytest.approx(0.5))
    assert (found["time_verdict"], found["time_multiplier"]) == ("within noise", pytest.approx(1))


def test_no_multiplier_is_read_at_a_loss_that_no_run_reached(draw):
    found = report(draw, pairs("idea", draw, lambda *_: 50))
    assert (found["verdict"], found["compute_multiplier"]) == ("better", pytest.approx(4))
    assert (found["interval"][1], found["size_trend"]) == (np.inf, "not measured")
    stuck = report(draw, [each._replace(loss=5 + draw.normal(0, 0.001)) for each in pairs("idea", draw)])
    assert (stuck["verdict"], stuck["compute_multiplier"], stuck["interval"][0]) == ("worse", pytest.approx(0.25), 0)


def test_a_score_that_should_rise(draw):
    points = pairs("baseline", draw) + pairs("idea", draw, lambda *_: 1.3)
    _, found = study_of(Results([each._replace(loss=1 / each.loss) for each in points], "piqa/acc")).reports
    assert (found["verdict"], found["compute_multiplier"]) == ("better", pytest.approx(1.3, rel=0.02))


def test_a_score_that_is_only_noise_rarely_gives_a_verdict(draw):
    verdicts = []
    for _ in range(100):
        points = [each._replace(loss=draw.normal(0.25, 0.01)) for name in "ab" for each in pairs(name, draw, seeds=3)]
        verdicts.append(study_of(Results(points, "acc", is_ladder=True)).reports[1]["verdict"])
    assert sum(each in ("within noise", "no verdict") for each in verdicts) >= 95


def test_a_largest_size_that_cannot_be_read_is_not_just_left_out(draw):
    """There the baseline overfits, and still wins."""
    baseline = [each._replace(loss=1 + each.tokens / 1e8) if each.size == 2e5 else each for each in pairs("a", draw)]
    _, found = study_of(Results(baseline + pairs("b", draw, lambda *_: 1.3), is_ladder=True)).reports
    assert found["verdict"] == "no verdict" and "at 200k parameters" in found["reason"]


def test_a_variant_that_has_diverged_is_never_better(draw):
    assert report(draw, pairs("idea", draw, lambda *_: 1.3), unstable={"idea"})["verdict"] == "unstable"


def test_a_variant_is_never_worse_than_what_is_left_of_a_baseline_that_has_diverged(draw):
    found = report(draw, pairs("idea", draw, lambda *_: 0.8), unstable={"baseline"}, is_ladder=True)
    assert found["verdict"] == "no verdict" and "did not diverge" in found["reason"]


def test_rough_tuning_widens_the_interval(draw):
    idea = pairs("idea", draw, lambda *_: 1.1)
    rough = {(name, size): Tuning(0, 0.03, 1, miss=1) for name in ("baseline", "idea") for size in (5e4, 1e5, 2e5)}
    assert (report(draw, idea)["verdict"], report(draw, idea, tunings=rough)["verdict"]) == ("better", "within noise")


def test_of_many_useless_ideas_rarely_any_wins(draw):
    any_verdict = 0
    for _ in range(20):
        points = [each for name in range(16) for each in pairs(str(name), draw, noise=0.003, seeds=3)]
        study = study_of(Results([each._replace(seconds=None) for each in points], is_ladder=True))
        any_verdict += any(each.words != "within noise" for each in study.verdicts.values())
    assert study.comparisons == 15 and any_verdict <= 2


@pytest.mark.parametrize("best", [-4.3, 0.4, 2.5])
@pytest.mark.parametrize("diverges_above", [0.6, 9])
def test_the_best_rate_is_found_between_the_tries(best, diverges_above):
    tries = {}
    while wanted := rates_to_try(tries, 0):
        tries |= {each: 0.02 * (each - best) ** 2 if each < best + diverges_above else np.inf for each in wanted}
    assert abs(tuned(tries).doublings - best) <= (1 / 16 if diverges_above > 1 else 1 / 2)


def test_a_rate_that_is_never_bracketed_is_no_best_rate():
    for loss in (lambda rate: np.inf, lambda rate: -0.02 * rate):
        tries = {}
        while wanted := rates_to_try(tries, 0):
            tries |= {each: loss(each) for each in wanted}
        assert tuned(tries) is None


@pytest.mark.full
def test_whole_ladders_on_measured_losses():
    """A small sample of the benchmark's."""
    equal, gain = (rates(name, 0.5, 40) for name in ("1 everywhere", "1.1 everywhere"))
    assert equal["any verdict"] <= 0.06 and gain["better"] >= 0.85 and gain["covered"] >= 0.9
