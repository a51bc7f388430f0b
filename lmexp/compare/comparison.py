"""Group runs by their settings, and rank the groups."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.compare.cautions import OBJECTIVES_SCORES, cautions
from lmexp.compare.gaps import Gap, gaps_from_first
from lmexp.compare.groups import Group
from lmexp.compare.measurement import PER_BYTE, START, check_alike
from lmexp.compare.settings import distinguish, identity, show
from lmexp.compare.stages import across_stages, starting_weights
from lmexp.compare.trials import Trial, find_trials
from lmexp.compare.versions import split_by_versions
from lmexp.errors import UserError
from lmexp.store.metrics import HIGHER_IS_BETTER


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
        if group is self.best:
            words = "best"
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
    return compare_by_each(folders, {metric: higher_is_better})[0]


def compare_by_each(folders: Iterable[str | Path], metrics: Mapping[str | None, bool | None]) -> list[Comparison]:
    """`metrics` says of each whether higher is better. The runs are read once, since they may be training."""
    trials, problems = find_trials(folders)
    starts, trials = starting_weights(trials), across_stages(trials)
    advice = "Compare the runs of one line, or choose another --metric, or score them alike with `lmexp eval`."
    comparisons = []
    for asked, higher_is_better in metrics.items():
        metric = _choose_metric(trials, asked)
        counted = ((trial, start) for trial, start in zip(trials, starts, strict=True) if trial.counts(metric))
        check_alike({each.name: (each.config, each.data | {START: start}) for each, start in counted}, metric, advice)
        comparisons.append(_rank(trials, metric, higher_is_better, problems))
    return comparisons


def _rank(trials: list[Trial], metric: str, higher_is_better: bool | None, problems: list[str]) -> Comparison:
    if higher_is_better is None:
        higher_is_better = bool(HIGHER_IS_BETTER.search(metric))

    settings, also_differ = distinguish(trials)
    settings = split_by_versions(trials, settings)
    by_settings: dict[str, Group] = {}
    for trial, its_settings in zip(trials, settings, strict=True):
        by_settings.setdefault(identity(its_settings), Group(its_settings, [], metric)).trials.append(trial)

    sign = -1 if higher_is_better else 1
    groups = sorted(
        by_settings.values(),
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
        several_tokenizers = len({trial.data.get("tokenizer") for trial in trials if trial.counts(metric)}) > 1
        return PER_BYTE if metric == "val/loss" and several_tokenizers and PER_BYTE in logged else metric
    if logged and metric not in logged:
        raise UserError(f"No run has logged {metric}. Give --metric one of: {', '.join(map(show, logged))}.")
    return metric
