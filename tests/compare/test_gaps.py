import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import Case, rates
from lmexp.compare.gaps import gaps_from_first

QUIET = [[2.00, 2.21, 2.10], [2.05, 2.25, 2.16], [2.03, 2.20, 2.15], [2.11, 2.27, 2.16]]


def gaps(rows):
    return gaps_from_first([dict(enumerate(row)) for row in rows])


def residual_variance(rows):
    """Of a least-squares fit with a term for each group and each seed."""
    groups, seeds = np.shape(rows)
    design = np.hstack([np.repeat(np.eye(groups), seeds, axis=0), np.tile(np.eye(seeds), (groups, 1))])
    residuals = np.ravel(rows) - design @ np.linalg.lstsq(design, np.ravel(rows))[0]
    return residuals @ residuals / ((groups - 1) * (seeds - 1))


def test_two_groups_get_the_paired_t_interval():
    (gap,) = gaps(QUIET[:2])
    assert (gap.low, gap.high) == pytest.approx(stats.ttest_rel(QUIET[1], QUIET[0]).confidence_interval())


def test_more_groups_get_tukeys_interval_unless_the_pair_itself_is_noisier():
    q = 4.896  # from the table of the studentized range, for 4 groups and 6 degrees of freedom
    steady, _, unsteady = gaps(QUIET)
    assert steady.high - steady.difference == pytest.approx(q * (residual_variance(QUIET) / 3) ** 0.5, rel=1e-3)
    own = stats.sem(np.subtract(QUIET[3], QUIET[0]))
    assert unsteady.high - unsteady.difference == pytest.approx(q / 2**0.5 * own, rel=1e-3)


def test_nearly_diverged_groups_do_not_hide_the_gaps_between_the_others():
    wild = [[5.0, 3.1, 4.0], [3.2, 6.0, 4.4]]
    steady, *_, last = gaps(QUIET + wild)
    q = 5.628  # for 6 groups, and the 6 degrees of freedom of the quiet ones
    assert steady.high - steady.difference == pytest.approx(q * (residual_variance(QUIET) / 3) ** 0.5, rel=1e-3)
    assert last.high - last.low > 1


def test_unpaired_groups_allow_for_their_number_too():
    groups = [{0: 1.0, 1: 1.2}, {2: 2.0, 3: 2.2}, {4: 3.0, 5: 3.2}]
    gap = gaps_from_first(groups)[0]
    assert gap.high - gap.difference == pytest.approx(8.331 * 0.1, rel=1e-3)  # q for 3 groups and 2 degrees of freedom


@pytest.mark.parametrize("case", [Case(2), Case(10), Case(20), Case(4, lost=0.2, seeds=5)], ids=str)
def test_equal_groups_are_seldom_told_apart(case):
    worse, best = rates(case, 300)
    assert best <= worse < 0.075  # two standard errors above 5%


def test_a_real_lead_is_found():
    assert rates(Case(10, lead=3), 200)[0] > 0.75
    assert rates(Case(10, lead=6), 200)[1] > 0.75
