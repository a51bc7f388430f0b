"""Group runs by their settings, and rank the groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmexp.compare.cautions import OBJECTIVES_SCORES, cautions
from lmexp.compare.groups import Group
from lmexp.compare.measurement import PER_BYTE, check_alike
from lmexp.compare.settings import distinguish, identity, show
from lmexp.compare.trials import Trial, find_trials
from lmexp.compare.versions import split_by_versions
from lmexp.errors import UserError
from lmexp.store.metrics import HIGHER_IS_BETTER


@dataclass(frozen=True)
class Comparison:
    metric: str
    higher_is_better: bool
    groups: list[Group]  # best first; those without a value last
    also_differ: list[str]  # keys left out because they change only along with the groups' settings
    warnings: list[str]

    @property
    def keys(self) -> list[str]:
        """The settings that differ."""
        return list(dict.fromkeys(key for group in self.groups for key in group.settings))

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    def as_json(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "groups": [self._group_as_json(group) for group in self.groups],
            "also_differ": self.also_differ,
            "warnings": self.warnings,
        }

    def _group_as_json(self, group: Group) -> dict[str, Any]:
        gap = group.gap_from(self.groups[0])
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
        return summary | {"gap": gap and gap._asdict(), "runs": runs}


def compare_runs(
    folders: Iterable[str | Path], metric: str | None = None, higher_is_better: bool | None = None
) -> Comparison:
    """Compare the runs in or below `folders` by the last value of `metric`."""
    trials, problems = find_trials(folders)
    metric = _choose_metric(trials, metric)
    advice = "Compare the runs of one line, or choose another --metric, or score them alike with `lmexp eval`."
    check_alike({each.name: (each.config, each.data) for each in trials if each.counts(metric)}, metric, advice)
    if higher_is_better is None:
        higher_is_better = bool(HIGHER_IS_BETTER.search(metric))

    settings, also_differ = distinguish(trials)
    settings = split_by_versions(trials, settings)
    by_settings: dict[str, Group] = {}
    for trial, its_settings in zip(trials, settings, strict=True):
        by_settings.setdefault(identity(its_settings), Group(its_settings, [], metric)).trials.append(trial)

    sign = -1 if higher_is_better else 1
    groups = sorted(by_settings.values(), key=lambda group: (not group.n, sign * (group.mean or 0)))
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
