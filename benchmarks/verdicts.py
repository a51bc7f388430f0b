"""How often `lmexp compare` is wrong, and how often it finds a real gap, in simulated sweeps."""

import argparse
from typing import NamedTuple

import numpy as np

from lmexp.compare.gaps import gaps_from_first


class Case(NamedTuple):
    """In units of a run's own noise. A seed adds as much again to all its runs."""

    groups: int
    lead: float = 0  # of the first group
    noise: tuple[float, ...] = (1,)  # of the first groups; the others have 1
    lost: float = 0  # the share of runs that did not finish
    seeds: int = 3


CASES = {
    "2 equal groups": Case(2),
    "10 equal groups": Case(10),
    "20 equal groups": Case(20),
    "10 equal groups of five seeds, a fifth of the runs missing": Case(10, lost=0.2, seeds=5),
    "10 equal groups, one 3 times as noisy": Case(10, noise=(3,)),
    "10 equal groups, one 30 times as noisy": Case(10, noise=(30,)),
    "10 groups, one ahead by 3 deviations": Case(10, lead=3),
    "10 groups, one ahead by 6 deviations": Case(10, lead=6),
}


def rates(case: Case, sweeps: int) -> tuple[float, float]:
    """The shares of sweeps in which some group is `worse`, and in which one is `best`."""
    draw = np.random.default_rng(0)
    noise = np.array([*case.noise, *[1] * (case.groups - len(case.noise))])[:, None]
    found = []
    for _ in range(sweeps):
        values = draw.normal(size=case.seeds) + noise * draw.normal(size=(case.groups, case.seeds))
        values[0] -= case.lead
        groups = [{seed: value for seed, value in enumerate(row) if draw.random() >= case.lost} for row in values]
        ranked = sorted(filter(None, groups), key=lambda group: sum(group.values()) / len(group))
        worse = [gap.low is not None and gap.low > 0 for gap in gaps_from_first(ranked)]
        found.append((any(worse), all(worse)))
    return tuple(np.mean(found, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=2000)
    sweeps = parser.parse_args().sweeps
    print("| Truth | Some group is `worse` | One is `best` |\n|---|---|---|")
    for name, case in CASES.items():
        print("| {} | {:.1%} | {:.1%} |".format(name, *rates(case, sweeps)), flush=True)
