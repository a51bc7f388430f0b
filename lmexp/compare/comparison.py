"""Group runs by their settings, rank the groups, and say why a ranking may mislead."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp import guest
from lmexp.compare.gaps import Gap, gaps_from_first
from lmexp.compare.measurement import PER_BYTE, check_alike, comparable
from lmexp.compare.settings import (
    CODE,
    DATA,
    Settings,
    across_stages,
    differing,
    experiments_of,
    grouped,
    label,
    show,
    starting_weights,
)
from lmexp.compare.trials import Trial, is_number, trials_to_judge
from lmexp.console import counted
from lmexp.errors import UserError, advice_in_python
from lmexp.store.metrics import HIGHER_IS_BETTER

# Rows of chat data vary in length, so seeds alone move the token count a little.
TOKEN_TOLERANCE = 0.01
OBJECTIVES_SCORES = ("val/preference_loss", "val/reward")


@dataclass(frozen=True, eq=False)
class Group:
    """The runs that differ in their seed alone."""

    settings: Settings
    trials: list[Trial]
    metric: str

    @cached_property
    def runs_by_seed(self) -> dict[int, list[Trial]]:
        """The runs that count, by the seed of the earliest stage in which they differ.

        Runs that share that seed share its luck, so they count as one.
        """
        stages = zip(*(trial.seeds for trial in self.trials), strict=False)
        stage = next((index for index, seeds in enumerate(stages) if len(set(seeds)) > 1), -1)
        return grouped((trial for trial in self.trials if trial.counts(self.metric)), lambda each: each.seeds[stage])

    @cached_property
    def by_seed(self) -> dict[int, float]:
        repeats = self.runs_by_seed.items()
        return {seed: statistics.fmean(each.last[self.metric] for each in runs) for seed, runs in repeats}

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


@dataclass(frozen=True)
class Comparison:
    metric: str
    higher_is_better: bool
    groups: list[Group]  # best first; then those with diverged runs; those without a value last
    also_differ: list[str]  # keys left out because they change only along with the groups' settings
    warnings: list[str]

    @property
    def keys(self) -> list[str]:
        """The settings that differ."""
        return list(dict.fromkeys(key for group in self.groups for key in group.settings))

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    @cached_property
    def gaps(self) -> dict[Group, Gap]:
        """From the first group, of the others that have a value."""
        ranked = [group for group in self.groups if group.n]
        return dict(zip(ranked[1:], gaps_from_first([group.by_seed for group in ranked]), strict=True))

    @property
    def best(self) -> Group | None:
        """None while a group has no value, since that one might be better."""
        return self._leader if all(group.n or group.diverged for group in self.groups) else None

    @property
    def _leader(self) -> Group | None:
        """The first group, if it stands clear. A group that diverged is beaten if even the rest of its runs trail."""
        first, *others = self.groups
        rivals = [group for group in others if group.n or group.diverged]
        beaten = (
            not gap or (self._trails(gap) and (group.diverged or gap.within_noise is False))
            for group, gap in zip(rivals, map(self.gaps.get, rivals), strict=True)
        )
        return first if rivals and first.n > 1 and not first.diverged and all(beaten) else None

    def _trails(self, gap: Gap) -> bool:
        return gap.difference < 0 if self.higher_is_better else gap.difference > 0

    def matching(self, group: Group) -> Group:
        """The same runs as a group of the comparison by another metric."""
        return next(each for each in self.groups if each.trials == group.trials)

    def verdict(self, group: Group) -> str:
        """With the runs that were not counted."""
        gap = self.gaps.get(group)
        if group is self._leader:
            words = "best" if self.best else "ahead of those with a value"
        elif group.n and group.mean == self.groups[0].mean and any(each.mean == group.mean for each in self.gaps):
            words = "tied"
        elif not gap:
            words = "ahead, but not clearly" if group.n and self.gaps else ""
        elif gap.within_noise is None:
            words = "too few seeds"
        else:
            words = "within noise" if gap.within_noise else "worse" if self._trails(gap) else "better on shared seeds"
            words += "" if gap.paired_seeds else " (unpaired)"
        missing = [trial for trial in group.trials if not trial.counts(self.metric)]
        reasons = Counter("without a value" if trial.finished else show(trial.status) for trial in missing)
        return ", ".join(filter(None, [words, *(f"{count} {reason}" for reason, count in reasons.items())]))

    def as_json(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "groups": [self._group_as_json(group) for group in self.groups],
            "also_differ": self.also_differ,
            "warnings": self.warnings,
        }

    def _group_as_json(self, group: Group) -> dict[str, Any]:
        gap = self.gaps.get(group)
        runs = [
            {
                "folder": str(trial.folder),
                "seed": trial.seed,
                "status": trial.status,
                "step": trial.value("step"),
                "value": trial.value(self.metric),
            }
            for trial in group.trials
        ]
        summary = {"settings": group.settings, "n": group.n, "mean": group.mean, "std": group.std}
        return summary | {"gap": gap and gap._asdict(), "verdict": self.verdict(group), "runs": runs}


def compare_runs(
    folders: Iterable[str | Path], metric: str | None = None, higher_is_better: bool | None = None
) -> Comparison:
    """Compare the runs in or below `folders` by the last value of `metric`."""
    with advice_in_python(not guest.owns_process):
        return compare_by_each(folders, {metric: higher_is_better})[0]


def compare_by_each(folders: Iterable[str | Path], metrics: Mapping[str | None, bool | None]) -> list[Comparison]:
    """`metrics` says of each whether higher is better. The runs are read once, since they may be training."""
    trials, problems = trials_to_judge(folders)
    starts, trials = starting_weights(trials), across_stages(trials)
    advice = "Compare the runs of one line, or choose another --metric."
    comparisons = []
    for asked, higher_is_better in metrics.items():
        metric = _choose_metric(trials, asked)
        started = zip(trials, starts, strict=True)
        measured = {each.name: (each.config, each.measured | start) for each, start in started if each.counts(metric)}
        check_alike(measured, metric, advice, offers_eval=True)
        comparisons.append(_rank(trials, metric, higher_is_better, problems))
    return comparisons


def _rank(trials: list[Trial], metric: str, higher_is_better: bool | None, problems: list[str]) -> Comparison:
    if higher_is_better is None:
        higher_is_better = bool(HIGHER_IS_BETTER.search(metric))

    experiments, also_differ = experiments_of(trials)
    sign = -1 if higher_is_better else 1
    groups = sorted(
        (Group(settings, seeds, metric) for settings, seeds in experiments),
        key=lambda group: (not group.n, group.diverged / len(group.trials), sign * (group.mean or 0)),
    )
    return Comparison(metric, higher_is_better, groups, also_differ, [*problems, *cautions(groups, metric)])


def _choose_metric(trials: list[Trial], metric: str | None) -> str:
    logged = sorted({name for trial in trials for name in trial.last})
    if metric is None:
        own = {trial.config.get("run", {}).get("metric") for trial in trials}
        # Earlier releases stored val/loss as every run's metric, though it may rise as DPO or GRPO learns.
        scores = [each for each in OBJECTIVES_SCORES if all(each in trial.last for trial in trials if trial.finished)]
        preferred = [*(own - {"val/loss"} if len(own) == 1 else ()), *scores, "val/loss", "train/loss"]
        metric = next((each for each in preferred if each in logged), "val/loss")
        tokenizers = (trial.data.get("tokenizer") for trial in trials if trial.counts(metric))
        return comparable(metric, tokenizers) if PER_BYTE in logged else metric
    if logged and metric not in logged:
        raise UserError(f"No run has logged {metric}. Give --metric one of: {', '.join(map(show, logged))}.")
    return metric


def cautions(groups: list[Group], metric: str) -> Iterator[str]:
    """Warnings about `groups`, which are ranked best first."""
    if not groups[0].n:
        yield f"No run has finished with a value of {show(metric)}, so nothing is ranked."
        return
    yield from _edges(groups)
    ranked = [trial for group in groups for trial in group.trials if trial.counts(metric)]
    for score in OBJECTIVES_SCORES if metric == "val/loss" else ():
        if any(score in trial.last for trial in ranked):
            yield f"val/loss may rise as these runs learn: use --metric {score}, or train with run.metric={score}."
    yield from _unequal_ground(ranked)
    data = {trial.data.get("train") for group in groups if DATA in group.settings for trial in group.trials}
    if len(data - {None}) > 1:
        yield f"Runs with the same settings differ in their training data, so {DATA} tells them apart."
    for group in groups:
        yield from _within(group)


def _edges(groups: list[Group]) -> Iterator[str]:
    best = groups[0].settings
    # Each optimizer, say, has its own grid of rates. A rate that diverged is part of it.
    grid = [group.settings for group in groups if _categories(group.settings) == _categories(best)]
    for key, value in best.items():
        tried = {settings[key] for settings in grid if is_number(settings.get(key))}
        if len(tried) < 2 or key.startswith(("hw.", "parallel.")) or value == 0:
            continue
        if value in (min(tried), max(tried)):
            side = "lower" if value == min(tried) else "higher"
            yield f"The best {label({key: value})} is at the edge of the grid: try {side} values."


def _categories(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not is_number(value)}


def _unequal_ground(trials: list[Trial]) -> Iterator[str]:
    tokens = [count for trial in trials if (count := trial.value("tokens"))]
    if tokens and max(tokens) > min(tokens) * (1 + TOKEN_TOLERANCE):
        yield f"The runs differ in their training tokens, from {min(tokens):,.0f} to {max(tokens):,.0f}."
    if files := differing([trial.code for trial in trials]):
        yield f"The runs differ in their code, and are never pooled across it: {', '.join(map(show, files))}."


def _within(group: Group) -> Iterator[str]:
    name = label(group.settings)
    ranked = [trial for trial in group.trials if trial.counts(group.metric)]
    if ranked and (lacking := sum(trial.finished for trial in group.trials) - len(ranked)):
        yield f"{name}: the mean leaves out {counted(lacking, 'run')} without a finite {show(group.metric)}."
    if ranked and group.diverged:
        yield (
            f"{name}: {group.diverged} of {len(group.trials)} runs diverged. The mean of the rest flatters it, "
            "so it ranks below the settings that diverged less often."
        )
    for seed, runs in group.runs_by_seed.items():
        if len(runs) > 1:
            names = " and ".join(show(each.name) for each in runs)
            yield f"{names} have the same settings and come from seed {seed}, so they are averaged and count as one."
    if CODE in group.settings:
        yield f"{name} is the code of {show(group.trials[0].name)}."
    for trial in ranked:
        if edited := sorted(name for name, checksums in trial.code.items() if len(checksums) > 1):
            yield f"{show(trial.name)} was resumed after its code had changed: {', '.join(map(show, edited))}."
