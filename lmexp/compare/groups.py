"""Statistics over the seeds of one setting."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from lmexp.compare.gaps import CONFIDENCE as CONFIDENCE
from lmexp.compare.settings import Settings
from lmexp.compare.trials import Trial


@dataclass(frozen=True, eq=False)
class Group:
    """The runs that differ in their seed alone."""

    settings: Settings
    trials: list[Trial]
    metric: str

    @cached_property
    def by_seed(self) -> dict[int, float]:
        """The finished runs' values, by the seed of the earliest stage in which they differ.

        Runs that share that seed share its luck, so they count as one.
        """
        stages = zip(*(trial.seeds for trial in self.trials), strict=False)
        stage = next((index for index, seeds in enumerate(stages) if len(set(seeds)) > 1), -1)
        repeats = defaultdict(list)
        for trial in self.trials:
            if trial.counts(self.metric):
                repeats[trial.seeds[stage]].append(trial.last[self.metric])
        return {seed: statistics.fmean(values) for seed, values in repeats.items()}

    @property
    def n(self) -> int:
        return len(self.by_seed)

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.by_seed.values()) if self.n else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.by_seed.values()) if self.n > 1 else None

    @property
    def diverged(self) -> int:
        return sum(trial.status == "diverged" for trial in self.trials)
