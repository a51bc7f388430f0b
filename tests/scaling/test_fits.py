from collections import Counter

import numpy as np
import pytest
from scipy.optimize import least_squares, minimize_scalar
from scipy.special import logsumexp

from lmexp.errors import UserError
from lmexp.scaling import read_results
from lmexp.scaling.fits import Fit, SeedNoise, interval
from lmexp.scaling.law import Fitter
from tests.scaling.simulated import LENGTHS, SIZES, TRUTH, fit_laws, runs, true_loss


@pytest.fixture
def draw():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def chinchilla(real_data):
    return read_results(real_data / "scaling" / "chinchilla_points.csv").points


def test_the_published_refit_of_chinchilla(chinchilla):
    """Besiroglu et al. (2024), who leave out the five highest losses."""
    (fit,) = fit_laws(sorted(chinchilla, key=lambda point: point.loss)[:-5], flops=5.76e23).reports
    assert [fit[name] for name in TRUTH] == pytest.approx([1.8172, 477.8, 2143, 0.3473, 0.3672], rel=5e-4)
    published = {"E": [1.77, 1.87], "alpha": [0.32, 0.37], "beta": [0.33, 0.41]}
    assert {name: fit["intervals"][name] for name in published} == {
        name: pytest.approx(ends, abs=0.01) for name, ends in published.items()
    }
    best = fit["optimum"]
    assert (best["parameters"], best["tokens"] / best["parameters"]) == pytest.approx((73.2e9, 17.9), rel=2e-3)
    assert best["extrapolated"]


def test_a_refit_is_scipys_fit_of_the_resampled_runs(chinchilla, draw):
    parameters, tokens, losses = np.array([point[1:4] for point in chinchilla]).T
    fitter, drawn = Fitter(parameters, tokens), draw.integers(len(losses), size=len(losses))
    ours = fitter.refit(fitter.fit(losses), losses[None], np.bincount(drawn, minlength=len(losses))[None])

    def residuals(theta):
        e, a, b, alpha, beta = theta
        terms = [np.full(len(drawn), e), a - alpha * np.log(parameters[drawn]), b - beta * np.log(tokens[drawn])]
        return logsumexp(terms, axis=0) - np.log(losses[drawn])

    theirs = least_squares(residuals, [0.6, 6, 8, 0.3, 0.4], loss="huber", f_scale=1e-3, ftol=1e-14, xtol=1e-14).x
    assert [ours.E[0], ours.alpha[0], ours.beta[0]] == pytest.approx([np.exp(theirs[0]), *theirs[3:]], rel=2e-3)


def test_exact_runs_give_their_law_its_best_size_and_the_run_that_was_left_out(draw):
    (fit,) = fit_laws(runs("a", draw, noise=0), flops=1e12).reports
    assert {name: fit[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-4)
    best = minimize_scalar(lambda log: true_loss(np.exp(log), 1e12 / 6 / np.exp(log)), (10, 14))
    assert (fit["optimum"]["parameters"], fit["optimum"]["loss"]) == pytest.approx((np.exp(best.x), best.fun), rel=1e-3)
    assert not fit["optimum"]["extrapolated"]
    assert abs(fit["held_out"]["error"]) < 1e-5


def test_the_largest_run_does_not_inform_its_own_prediction(draw):
    *others, largest = runs("a", draw, noise=0)
    (fit,) = fit_laws([*others, largest._replace(loss=largest.loss / 1.1)]).reports
    assert fit["held_out"]["error"] == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(
    ("multiplier", "words"),
    [
        (lambda flops: 2.0, "better"),
        (lambda flops: 0.5, "worse"),
        (lambda flops: 1.0, "within noise"),
        (lambda flops: 1.1 * (flops / 6e13) ** -0.15, "a gain that shrinks with size"),
    ],
)
def test_verdicts(draw, multiplier, words):
    _, fit = fit_laws(runs("baseline", draw) + runs("idea", draw, multiplier=multiplier)).reports
    assert fit["verdict"] == words
    if multiplier(1) == multiplier(2):
        assert fit["compute_multiplier"] == pytest.approx(multiplier(1), rel=0.1)
        low, high = fit["intervals"]["compute_multiplier"]
        assert low < multiplier(1) < high


def test_a_variant_does_not_pay_for_sizes_that_it_did_not_train(draw):
    _, fit = fit_laws(runs("baseline", draw) + [each for each in runs("a", draw) if each.parameters > SIZES[0]]).reports
    assert fit["verdict"] == "within noise" and fit["size_trend"] in ("none found", "not measured")
    assert [each["compute_multiplier"] for each in fit["by_size"]] == pytest.approx([1, 1], rel=0.05)


def test_a_variant_pays_for_its_real_flops(draw):
    baseline = runs("baseline", draw)
    sparse = [point._replace(variant="sparse", flops=point.flops / 3) for point in baseline]
    copy = [point._replace(variant="copy") for point in baseline]
    _, cheaper, same = fit_laws(baseline + sparse + copy).reports
    assert (cheaper["compute_multiplier"], cheaper["verdict"]) == (pytest.approx(3), "better")
    assert (same["compute_multiplier"], same["verdict"]) == (pytest.approx(1), "within noise")


@pytest.mark.full
@pytest.mark.parametrize("noise", [{"noise": 0.003}, {"noise": 0.001, "seed_noise": 0.005, "seeds": 3}], ids=str)
def test_intervals_cover_the_truth_and_equal_variants_are_rarely_told_apart(draw, noise):
    trials, counts = 50, Counter()
    for _ in range(trials):
        study = fit_laws(runs("a", draw, **noise) + runs("b", draw, **noise), refits=200)
        counts["told apart"] += study.verdicts["b"].words != "within noise"
        seed_noise = SeedNoise.among(study.results.points)
        for index, (variant, points) in enumerate(study.results.by_variant.items()):
            fit = study.fits.get(variant) or Fit(points, seed_noise, index, 200)  # also a law too loose to be shown
            ranges = {name: interval(getattr(fit.refits, name)) for name in TRUTH}
            counts.update(name for name, (low, high) in ranges.items() if low <= TRUTH[name] <= high)
    assert counts["told apart"] <= 0.08 * trials
    assert min(counts[name] for name in TRUTH) >= 0.88 * 2 * trials


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda points: points[:10], "2 sizes"),
        (lambda points: [each for each in points if each.tokens in LENGTHS[:2]], "2 lengths"),
        (lambda points: points[::4], "5 different runs"),
        (
            lambda points: [each._replace(parameters=each.tokens / 20 + each.parameters / 1e3) for each in points],
            "in step",
        ),
        (lambda points: [each._replace(loss=2 + each.tokens / 1e8) for each in points], "does not fall with more"),
        (
            lambda points: [each._replace(loss=true_loss(SIZES[0], each.tokens)) for each in points],
            "not fall with size",
        ),
        (lambda points: [each._replace(loss=each.loss - 1.1) for each in points], "do not pin down E"),
        (lambda points: [each._replace(loss=each.loss * 1.1 ** (i % 2)) for i, each in enumerate(points)], "misses"),
    ],
)
def test_runs_that_cannot_support_a_fit(draw, change, reason):
    with pytest.raises(UserError, match=f"cannot support a fit.*{reason}"):
        fit_laws(change(runs("a", draw)), refits=50)
    study = fit_laws(runs("baseline", draw) + change(runs("a", draw)), refits=50)
    assert list(study.fits) == ["baseline"] and reason in study.unfitted["a"] and study.reports[1]["alpha"] is None


def test_laws_give_no_verdict_where_the_smallest_size_is_always_the_cheapest(draw):
    """Equal at the smallest size, which is all that the laws' frontiers would see, and far better at the largest."""

    def short(name, gain):
        points = runs(name, draw)
        return [each._replace(loss=true_loss(each.parameters * 30, each.tokens * gain(each))) for each in points]

    study = fit_laws(short("baseline", lambda _: 1) + short("a", lambda each: (each.parameters / SIZES[0]) ** 0.15))
    assert len(study.fits) == 2
    assert (study.verdicts["a"].words, study.verdicts["a"].size_trend) == ("better", "grows")


@pytest.mark.parametrize(("last", "is_gone"), [(0.98, True), (1.3, False)])
def test_a_shrinking_gain_is_given_at_the_largest_scale(draw, last, is_gone):
    baseline = runs("baseline", draw, noise=0.005)
    most = max(each.flops for each in baseline)
    study = fit_laws(baseline + runs("a", draw, 0.005, lambda flops: last * (flops / most) ** -0.15), refits=200)
    assert study.verdicts["a"].words == "a gain that shrinks with size"
    assert (study.verdicts["a"].multiplier.value < 1) == is_gone


def test_a_small_grid_gets_a_warning(draw):
    points = runs("a", draw)
    small = [each for each in points if each.parameters < 1e6 and each.tokens < 3e6]
    assert "With 9 runs" in " ".join(fit_laws(small, refits=50).warnings)
    assert not fit_laws(points, refits=50).warnings
