"""Find runs, and read what a comparison needs from each."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmexp.config.kinship import VALIDATES_ON
from lmexp.config.stored import checked_config
from lmexp.console import counted
from lmexp.errors import RunError, UserError
from lmexp.store import RunFolder
from lmexp.store.kept import with_originals
from lmexp.store.secrets import redact_config

BLOW_UP = 0.2  # in the logarithm of a loss
LARGEST_VOCABULARY = 2**18  # for a model whose config does not say


@dataclass(frozen=True, eq=False)
class Trial:
    """A run as its folder records it, in whatever state it is."""

    folder: Path
    name: str  # its path below the folder that all the runs share
    config: dict[str, Any]
    provenance: dict[str, Any]
    status: str  # that of result.json; "unfinished" while it runs or after a crash
    records: list[dict[str, Any]]
    last: dict[str, Any]  # the last value of each metric
    parent: "Trial | None" = None  # the run that it started from, where `across_stages` has found that
    with_seeds: str = ""  # of a parent: a name for it together with the other seeds of its experiment

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def seeds(self) -> tuple[int, ...]:
        """Of each stage, the earliest first."""
        return (*self.parent.seeds, self.seed) if self.parent else (self.seed,)

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def blew_up(self) -> bool:
        """Whether it finished far worse than guessing. Overfitting can do that too, but only on held-out text."""
        if not (self.finished and "train/perplexity" in self.last):  # other objectives need not predict tokens
            return False
        guessing = math.log(self.config.get("model", {}).get("vocab_size") or LARGEST_VOCABULARY)
        before = [record.get("val/loss") or 0 for record in self.records[:1] if record["step"] == 0]  # trained weights
        losses = [loss for name in ("train/loss", "val/loss") if (loss := self.value(name)) is not None]
        return min(losses, default=0) > max([guessing, *before]) * math.exp(BLOW_UP)

    @property
    def code(self) -> dict[str, list[str]]:
        """Each file's checksums, of which it has several if it was edited between two attempts."""
        started = [self.provenance, *self.provenance.get("resumes", [])]
        attempts = [  # without those whose steps were all trained again
            each.get("code", {})
            for index, each in enumerate(started)
            if all(later["step"] > each.get("step", 0) for later in started[index + 1 :])
        ]
        return {name: sorted({each[name] for each in attempts if name in each}) for name in set().union(*attempts)}

    @property
    def data(self) -> dict[str, str]:
        return self.provenance.get("fingerprints") or {}

    @property
    def measured(self) -> dict[str, str]:
        """The fingerprints by which its metrics compare with another run's."""
        return self.data | {VALIDATES_ON: self.provenance.get(VALIDATES_ON, "")}

    def value(self, metric: str) -> float | None:
        value = self.last.get(metric)
        return value if is_number(value) else None

    def counts(self, metric: str) -> bool:
        """Whether it enters the statistics."""
        return self.finished and self.value(metric) is not None


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def find_trials(folders: Iterable[str | Path]) -> tuple[list[Trial], list[str]]:
    """Every run in or below `folders`, once; and what had to be left out."""
    found: list[Path] = []
    problems: list[str] = []
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run, a sweep or a folder of them.")
        below = list(_runs_below(folder.resolve(), set(), problems))
        if not below:
            raise UserError(" ".join([f"{folder} holds no run. Name a run, a sweep or a folder of them.", *problems]))
        found += below
    shared = os.path.commonpath([path.parent for path in found])
    trials = []
    for path in dict.fromkeys(found):
        try:
            trials.append(read_trial(path, str(path.relative_to(shared))))
        except (UserError, RunError) as error:
            problems.append(f"Left out {path}: {' '.join(str(error).split())}")
    if not trials:
        raise UserError(" ".join(problems))
    return trials, problems


def trials_to_judge(folders: Iterable[str | Path]) -> tuple[list[Trial], list[str]]:
    """Likewise, but a run that blew up has diverged, whatever its folder says."""
    trials, problems = find_trials(folders)
    if blown_up := sum(trial.blew_up for trial in trials):  # their scatter would hide any gap, even their own
        problems.append(f"Counted as diverged: {counted(blown_up, 'run')} that finished far worse than guessing.")
        trials = [replace(trial, status="diverged") if trial.blew_up else trial for trial in trials]
    return trials, problems


def _runs_below(folder: Path, seen: set[Path], problems: list[str]) -> Iterator[Path]:
    seen.add(folder)  # links are followed, and may form a loop
    try:
        if RunFolder(folder).started or all((folder / name).exists() for name in ("provenance.json", "config.yaml")):
            yield folder  # also one whose provenance is damaged, so that it is named
            return
        children = [child.resolve() for child in sorted(folder.iterdir()) if child.name[0] != "." and child.is_dir()]
    except OSError as error:
        problems.append(f"Left out {folder}, which cannot be read: {error.strerror}.")
        return
    for child in children:
        if child not in seen:
            yield from _runs_below(child, seen, problems)


def read_trial(path: Path, name: str) -> Trial:
    run = RunFolder(path)
    # Each run falls back on its own copy of a tokenizer that is gone, which would tell seeds apart.
    config = redact_config(with_originals(checked_config(run)) | {"tokenizer": run.config["tokenizer"]})
    records = run.metrics()
    result = run.result or {"status": "unfinished"}
    last = run.last_metrics(result["status"] == "finished", records) or result.get("metrics", {})
    return Trial(path, name, config, run.provenance, result["status"], records, last)
