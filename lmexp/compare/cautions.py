"""Reasons not to take a ranking at face value."""

from collections.abc import Iterator

from lmexp.compare.groups import Group
from lmexp.compare.settings import Settings, label, show
from lmexp.compare.trials import Trial, is_number
from lmexp.compare.versions import CODE, DATA, differing

# Rows of chat data vary in length, so seeds alone move the token count a little.
TOKEN_TOLERANCE = 0.01
OBJECTIVES_SCORES = ("val/preference_loss", "val/reward")


def cautions(groups: list[Group], metric: str) -> Iterator[str]:
    """Warnings about `groups`, which are ranked best first."""
    if not groups[0].n:
        yield f"No run has finished with a value of {show(metric)}, so nothing is ranked."
        return
    yield from _edges(groups)
    counted = [trial for group in groups for trial in group.trials if trial.counts(metric)]
    for score in OBJECTIVES_SCORES if metric == "val/loss" else ():
        if any(score in trial.last for trial in counted):
            yield f"val/loss may rise as these runs learn: use --metric {score}, or train with run.metric={score}."
    yield from _unequal_ground(counted)
    if _differ([trial for group in groups if DATA in group.settings for trial in group.trials], "train"):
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
    counted = [trial for trial in group.trials if trial.counts(group.metric)]
    if counted and group.diverged:
        yield (
            f"{name}: {group.diverged} of {len(group.trials)} runs diverged. The mean of the rest flatters it, "
            "so it ranks below the settings that diverged less often."
        )
    if len(counted) > group.n:
        yield f"{name}: runs that repeat a seed, their own or an earlier stage's, are averaged and count as one."
    if CODE in group.settings:
        yield f"{name} is the code of {show(group.trials[0].name)}."
    for trial in counted:
        if edited := sorted(name for name, checksums in trial.code.items() if len(checksums) > 1):
            yield f"{show(trial.name)} was resumed after its code had changed: {', '.join(map(show, edited))}."


def _differ(trials: list[Trial], fingerprint: str) -> bool:
    found = {trial.data.get(fingerprint) for trial in trials}
    return len(found - {None}) > 1
