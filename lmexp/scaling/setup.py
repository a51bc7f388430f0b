"""From a command to a ladder that is ready to climb: its variants checked, and its plan made or read back."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lmexp.compare.measurement import check_alike, comparable
from lmexp.config.formulas import formulas_in
from lmexp.console import say, warn_once
from lmexp.errors import RunError, UserError
from lmexp.launch.sweep import Sweeper
from lmexp.run.opening import check_against
from lmexp.run.resolving import MOST_PASSES
from lmexp.scaling.entries import AFRESH, check_unchanged, entries_of
from lmexp.scaling.ladder import Ladder, Progress
from lmexp.scaling.plan import FULL_LENGTH, Budget, Plan, Price, narrowest_sizes
from lmexp.scaling.planner import Planner
from lmexp.scaling.record import Cell, Entry, Record, read_record
from lmexp.scaling.trainer import Trainer
from lmexp.scaling.variant import Variant
from lmexp.store import RunFolder
from lmexp.store.lock import writer_lock
from lmexp.user_code import Sources, imported_sources, named_sources

PAGE = "report.html"
DEFAULT_BUDGET = Budget(10, "minutes")
MOST_PROBES = 5  # sizes that are timed in order to plan


@dataclass
class Request:
    variants: dict[str, list[str]]  # each one's overrides, the baseline first
    seeds: list[list[str]]  # the override of each
    budget: Budget | None
    sizes: int | None
    folder: Path


class Setup:
    """Every launcher makes the same calls."""

    def __init__(self, request: Request, record: Record | None, sweeper: Sweeper, typed: list[str]) -> None:
        self.folder, self.sweeper, self.found = request.folder, sweeper, repr(record)
        self.variants, sources = self._build(request)
        baseline = self.variants[0]
        self.metric = baseline.run.config["run"]["metric"]
        self.judged_by = self._check_alike()
        seeds = [sweeper.composer.with_hydra([*baseline.overrides, *each]).seed for each in request.seeds]
        seeds = list(dict.fromkeys(seeds))
        if not all(type(each) is int and 0 <= each < 2**31 for each in seeds):
            raise UserError(f"A seed is a whole number from 0 up, and these are {seeds}.")
        budget = request.budget or (record.plan.budget if record else DEFAULT_BUDGET)
        self.planner = Planner(budget, seeds, request.sizes, self.variants)
        self._trainer = partial(Trainer, sweeper=sweeper, typed=typed, folder=self.folder)
        self.record = self._reopened(record, request) if record else self._planned()
        self.trainer = self._trainer(self.record, entries_of(self.record, self.variants, sources))
        sweeper.launchers.on_leader(self._check)

    def climb(self) -> dict[str, str]:
        """Why each variant failed that did."""
        launchers, entries = self.sweeper.launchers, list(self.trainer.variants)
        save = partial(launchers.on_leader, lambda: self.record.write(self.folder))
        with ExitStack() as stack:
            launchers.on_leader(lambda: self._lock(stack))
            save()
            ladder = Ladder(self.record, entries, self.trainer, self.planner, save)
            if launchers.leads:
                self.trainer.after_run = (progress := Progress(ladder)).update
                stack.enter_context(closing(progress.bar))
            try:
                ladder.climb()
            except SystemExit:
                if launchers.leads:
                    say(f"\nStopped. To go on, repeat the command with run.dir={shlex.quote(str(self.folder))}")
                raise
        return {each.name: each.failure for each in entries if each.failure}

    def as_json(self) -> dict[str, Any]:
        plan, planner = self.record.plan, self.planner
        spare = plan.is_open and plan.cost(planner.prices) < 0.9 * plan.budget.amount

        def describe(variant: Variant, index: int) -> dict[str, Any]:
            size, lengths = plan.sizes[index], variant.lengths(plan.tokens[index])
            shape = variant.run.config["model"] | size.of(variant.run.config["model"])
            return variant.model(size)._asdict() | {
                **{key: shape.get(key) for key in ("layers", "heads", "kv_heads")},
                "seeds": plan.all_seeds[: plan.seeds_at(index)],
                "steps": [each.steps for each in lengths],
                "tokens": [round(each.steps * variant.tokens_per_step) for each in lengths],
                "forks_at": [each.forks_at for each in lengths],
            }

        return {
            "metric": self.judged_by,
            "spare_budget": str(plan.budget) if spare else None,
            "flops": plan.cost(planner.in_flops),
            "minutes": plan.cost(planner.in_minutes) if planner.baseline.timed else None,
            "runs": round(plan.cost(lambda *_: [Price(1, FULL_LENGTH, 0)] * len(self.variants))),
            "is_short_of_data": not planner.has_data_for(planner.with_larger_size(plan)),
            "second_size": self.record.second_size,
            "variants": [
                {"name": entry.name, "models": [describe(variant, index) for index in range(len(plan.sizes))]}
                for entry, variant in self.trainer.variants.items()
            ],
        }

    def _build(self, request: Request) -> tuple[list[Variant], list[Sources]]:
        """With each one's own files: those that it names, and any other that it was the first to import."""
        variants, sources, seen = [], [], Sources()
        for name, job in request.variants.items():
            run, formulas = self.sweeper.run_of(job), formulas_in(self.sweeper.composer.with_hydra(job))
            variants.append(Variant(name, job, run, formulas))
            imported = imported_sources(run.config)
            sources.append(named_sources(run.config) | {each: imported[each] for each in imported.keys() - seen.keys()})
            seen |= imported
        return variants, sources

    def _check_alike(self) -> str:
        """The metric that compares them."""
        if len({each.leaves_base_width for each in self.variants if "base_width" in each.run.config["model"]}) > 1:
            raise UserError(
                "model.base_width changes the loss by itself: set it for the baseline too, in a new ladder."
            )
        if other := {each.run.config["run"]["metric"] for each in self.variants} - {self.metric}:
            raise UserError(f"The variants would be judged by {self.metric} and by {min(other)}: set one run.metric.")
        measured = {each.name: (each.run.config, each.run.measured) for each in self.variants}
        metric = comparable(self.metric, (each["tokenizer"] for _, each in measured.values()))
        check_alike(measured, metric, "Give all the same data and eval keys.")
        return metric

    def _planned(self) -> Record:
        planner, runs = self.planner, [each.run for each in self.variants]
        head_ranks = max(each.dims.tp * each.dims.cp for each in runs)
        narrowest = list(narrowest_sizes([each.config["model"] for each in runs], head_ranks))
        plan = planner.least(narrowest[-1], 1)
        for _ in range(MOST_PROBES if planner.budget.unit == "minutes" else 0):
            if plan.sizes[-1] in planner.baseline.timed:
                break
            self._probe(plan)
            plan = planner.choose(narrowest)
        plan = planner.choose(narrowest)
        if not all(each.is_long_enough(min(planner.most_tokens, 1e15)) for each in self.variants):
            raise UserError(
                f"{MOST_PASSES} passes over this data are too few steps for a ladder: use more data, or lower "
                "train.batch_size or data.seq_len."
            )
        if not all(each.is_long_enough(plan.tokens[0]) for each in self.variants):
            least = replace(plan, tokens=[planner.least_tokens]).cost(planner.prices)
            raise UserError(
                f"With {plan.budget} the runs would have too few steps to warm up and decay. Raise the budget to "
                f"{Budget(1.01 * least, plan.budget.unit)}, or lower train.batch_size or schedule.warmup_steps."
            )
        return Record(plan, self.metric, [], planner.for_a_second_size(plan, narrowest[-1]))

    def _probe(self, plan: Plan) -> None:
        """Time the plan's largest size, once."""
        entries = [Entry(each.name) for each in self.variants]
        plan = replace(plan, tokens=[max(each, self.planner.least_tokens) for each in plan.tokens])
        trainer = self._trainer(Record(plan, self.metric, entries), dict(zip(entries, self.variants, strict=True)))
        trainer.time(entries, len(plan.sizes) - 1, rounds=1)
        if failure := entries[0].failure:
            raise RunError(f"The baseline has no result: {failure}")

    def _reopened(self, record: Record, request: Request) -> Record:
        """The plan stands. Another budget may add stages to it."""
        plan, planner = record.plan, self.planner
        if (record.metric, plan.seeds) != (self.metric, planner.seeds):
            raise UserError(
                f"The ladder in {self.folder} has run.metric={record.metric} and seeds {plan.seeds}. {AFRESH}"
            )
        if (planner.budget, request.sizes or plan.most_sizes) != (plan.budget, plan.most_sizes):
            plan.budget, plan.most_sizes, plan.is_open = planner.budget, request.sizes or plan.most_sizes, True
        return record

    def _check(self) -> None:
        """Each variant at each size. The other jobs differ from these only in rate, length and seed."""
        check_unchanged(self.trainer, self.sweeper)
        plan = self.record.plan
        for entry, variant in self.trainer.variants.items():
            if not variant.is_long_enough(plan.tokens[0]):
                raise UserError(f"At this ladder's lengths, {entry.name} has too few steps to warm up and decay.")
            for size in range(len(plan.sizes) if entry.stages < len(plan.stages) else 0):
                run = self.sweeper.run_of(job := self.trainer.job(entry, Cell(size, 0, plan.seeds[0], FULL_LENGTH)))
                with self.sweeper.refusal_of(job):
                    check_against(run, RunFolder(self.folder / "grid" / "new"))
                for note in (*run.dataset.warnings, *run.notes()):
                    warn_once(note)

    def _lock(self, stack: ExitStack) -> None:
        stack.enter_context(writer_lock(self.folder))
        if repr(read_record(self.folder)) != self.found:
            raise UserError(f"Another ladder has just written to {self.folder}: repeat the command.")
