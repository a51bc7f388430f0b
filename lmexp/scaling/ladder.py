"""Carry out a ladder's plan, in rounds of jobs. A job that has finished is not trained again, so it restarts freely."""

import math
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lmexp.config.overrides import quote
from lmexp.console import counted, say
from lmexp.errors import RunError
from lmexp.launch.sweeper import Sweeper
from lmexp.scaling.plan import LENGTHS, TUNING_LENGTH, Plan, Variant, merged
from lmexp.scaling.points import MANIFEST, METRIC
from lmexp.store import RunFolder
from lmexp.store.files import FORMAT_VERSION, to_json, write_atomically
from lmexp.store.secrets import redact

FIRST_DOUBLINGS = (-1, 0, 1)
MOST_DOUBLINGS = 6

Key = TypeVar("Key", bound=Hashable)


class Ladder:
    """Every launcher makes the same calls. `typed` are the command's overrides, which choose Hydra's launcher."""

    def __init__(self, plan: Plan, sweeper: Sweeper, typed: list[str], folder: Path) -> None:
        self.plan, self.sweeper, self.typed, self.folder = plan, sweeper, typed, folder
        self.warnings: list[str] = []
        self.losses: dict[str, dict[int, float]] = {each.name: {} for each in plan.variants}  # by doublings of the rate
        self.runs: dict[str, list[Path]] = {each.name: [] for each in plan.variants}

    def check(self) -> None:
        """Each variant at each size. The other jobs differ from these only in rate, length and seed."""
        plan, self.sweeper.jobs.folder = self.plan, self.folder / "grid"
        for variant in plan.variants:
            for size in plan.sizes:
                self.sweeper.check(plan.job(variant, size, 0, 0, plan.seeds[0]))

    def train(self) -> None:
        self._tune()
        shorter: dict[tuple[int, int, int], Path] = {}
        for length in range(len(LENGTHS)):
            shorter = self._train_length(length, shorter)
            self.sweeper.launchers.on_leader(partial(self._write_manifest, complete=length == len(LENGTHS) - 1))

    def best_doublings(self, variant: Variant) -> int:
        losses = self.losses[variant.name]
        return min(sorted(losses), key=losses.__getitem__)  # of rates that all diverge, the lowest

    def _tune(self) -> None:
        """On a grid of factor 2, which grows until the best rate has a worse one on either side."""
        plan, variants = self.plan, {each.name: each for each in self.plan.variants}
        wanted = [(name, each) for name in variants for each in FIRST_DOUBLINGS]
        while wanted:
            jobs = {
                (name, each): plan.job(variants[name], plan.sizes[0], TUNING_LENGTH, each, plan.seeds[0])
                for name, each in wanted
            }
            for (name, doublings), (_, loss) in self._round("Tuning the rates", "tuning", jobs).items():
                self.losses[name][doublings] = loss
            wanted = [
                (name, each)
                for name in variants
                for each in self._untried(variants[name])
                if abs(each) <= MOST_DOUBLINGS
            ]
        for variant in plan.variants:
            if math.isinf(min(self.losses[variant.name].values())):
                raise RunError(f"{variant.name} diverges at every rate. Its runs are in {self.folder / 'tuning'}.")
            if self._untried(variant):
                self.warnings.append(
                    f"The best rate of {variant.name} is at the edge of those tried: start from another optimizer.lr."
                )

    def _untried(self, variant: Variant) -> list[int]:
        best = self.best_doublings(variant)
        return [each for each in (best - 1, best + 1) if each not in self.losses[variant.name]]

    def _train_length(self, length: int, shorter: dict[tuple[int, int, int], Path]) -> dict[tuple[int, int, int], Path]:
        """Takes and gives the folders of finished runs, by variant, size and seed."""
        plan, jobs = self.plan, {}
        for number, variant in enumerate(plan.variants):
            forks_at, next_forks_at, *_ = [*(each.forks_at for each in variant.lengths(plan.tokens)[length:]), 0]
            for index, size in enumerate(plan.sizes):
                for seed in plan.seeds_at(index):
                    job = plan.job(variant, size, length, self.best_doublings(variant), seed)
                    job = merged(job, [f"checkpoint.keep_every={next_forks_at}"] if next_forks_at else [])
                    if not forks_at:
                        jobs[number, index, seed] = job
                    elif parent := shorter.get((number, index, seed)):
                        checkpoint = RunFolder(parent).checkpoints_path / f"step_{forks_at}"
                        jobs[number, index, seed] = [*job, f"fork_from={quote(checkpoint)}"]
        outcomes = self._round(f"Length {length + 1} of {len(LENGTHS)}", "grid", jobs)
        for (number, _, _), (folder, _) in outcomes.items():
            self.runs[plan.variants[number].name].append(folder)
        return {key: folder for key, (folder, loss) in outcomes.items() if math.isfinite(loss)}

    def _round(self, title: str, subfolder: str, jobs: dict[Key, list[str]]) -> dict[Key, tuple[Path, float]]:
        """Each job's folder and final loss, which is infinite if it diverged."""
        sweeper, launchers = self.sweeper, self.sweeper.launchers
        sweeper.jobs.folder = self.folder / subfolder
        folders = launchers.on_leader(lambda: {key: sweeper.check(job) for key, job in jobs.items()})
        left = launchers.on_leader(lambda: [jobs[key] for key, folder in folders.items() if _loss_of(folder) is None])
        if launchers.leads:
            say(f"\n{title}: {counted(len(jobs), 'run')}, of which {len(left)} to train.")
        if left:
            with sweeper.launching():
                sweeper.composer.launch(
                    sweeper.jobs, [*self.typed, f"hydra.sweep.dir={quote(sweeper.jobs.folder)}"], left
                )
        losses = launchers.on_leader(lambda: {key: _loss_of(folder) for key, folder in folders.items()})
        if failed := [str(folders[key]) for key, loss in losses.items() if loss is None]:
            raise RunError(
                f"{counted(len(failed), 'run')} did not finish, such as {failed[0]}: see its result.json. "
                f"Repeat the command with run.dir={self.folder} to go on."
            )
        return {key: (folders[key], loss) for key, loss in losses.items() if loss is not None}

    def _write_manifest(self, complete: bool) -> None:
        def describe(variant: Variant) -> dict[str, Any]:
            tried = sorted(self.losses[variant.name].items())
            return {
                "name": variant.name,
                "rates": variant.rates(self.best_doublings(variant)),
                "tuning": [variant.rates(doublings) | {METRIC: loss} for doublings, loss in tried],
                "runs": [str(folder.relative_to(self.folder)) for folder in self.runs[variant.name]],
            }

        variants = [describe(each) for each in self.plan.variants]
        manifest = {
            "format_version": FORMAT_VERSION,
            "complete": complete,
            "warnings": self.warnings,
            "variants": variants,
        }
        write_atomically(self.folder / MANIFEST, to_json(redact(manifest), indent=2))


def _loss_of(folder: Path) -> float | None:
    """None for a run that has yet to end."""
    result = RunFolder(folder).result or {}
    return {"finished": result.get("metrics", {}).get(METRIC) or math.inf, "diverged": math.inf}.get(
        result.get("status", "")
    )
