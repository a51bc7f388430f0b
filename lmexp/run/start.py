"""Where a run's weights and state come from: its own checkpoint, a parent's, `init_from`, or the seed."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lmexp.config import Config
from lmexp.config.keys import flatten
from lmexp.config.kinship import goes_on_from
from lmexp.config.schedules import values_at
from lmexp.config.stored import experiment_changes
from lmexp.contracts import Cursor, Metrics
from lmexp.data.forking import Parent, cursor_of_fork
from lmexp.errors import UserError
from lmexp.run.parts import Run
from lmexp.store import Checkpoint, RunFolder, find_checkpoint
from lmexp.store.checkpoint import Progress
from lmexp.store.metrics import Records

if TYPE_CHECKING:
    from torch import Tensor

    from lmexp.store.tensors import StoredTensors


@dataclass
class Start:
    initial_weight: Callable[[str], Tensor]
    saved: StoredTensors | None = None  # this replica's
    progress: Progress = field(default_factory=Progress)
    cursor: Cursor = field(default_factory=Cursor)
    records: Iterable[Metrics] = ()  # the metrics so far
    parent: Checkpoint | None = None  # of a fork that has no checkpoint of its own yet
    notes: Sequence[str] = ()  # for the user

    @property
    def last_logged_step(self) -> int:
        """A step whose evaluation was cut short has yet to be logged."""
        return self.progress.step - bool(self.progress.unlogged)


def find_start(run: Run, own: Checkpoint | None, replica: int = 0, parent: Checkpoint | None = None) -> Start:
    """Opens and checks the source, but reads no weight yet."""
    from lmexp.weights.sources import check_unchanged

    if own:
        run.blueprint.check_resume(own)
        check_unchanged(own, lambda: run.frozen_fingerprints)
        return _continue_from(run, own, _state_of(own, replica))
    if run.config["fork_from"]:
        return _fork(run, parent or find_checkpoint(run.config["fork_from"]), replica)
    initial_weight = run.blueprint.initial_weights(trains_on=run.hardware.device_type if run.trains else None)
    return Start(initial_weight, notes=[*run.blueprint.notes_on_start(), *_notes_on_replay(run)] if run.trains else ())


def _notes_on_replay(run: Run) -> list[str]:
    if not (source := run.config["init_from"] and find_checkpoint(run.config["init_from"])):
        return []
    parent, keys = RunFolder(source.run_path), ("seed", "objective")
    same_data = parent.provenance["fingerprints"].get("train") == run.fingerprints.get("train")
    if not (same_data and all(parent.config[key] == run.config[key] for key in keys)):
        return []
    return [
        "The run of init_from had this data and seed, so this one reads its rows again, in the same order. "
        "`lmexp fork` goes on from where it stopped, and another seed gives another order."
    ]


def _state_of(checkpoint: Checkpoint, replica: int) -> StoredTensors:
    own = checkpoint.tensors.under(f"replica_{replica}/")
    return own if own.stored_names else checkpoint.tensors


def _continue_from(run: Run, checkpoint: Checkpoint, saved: StoredTensors) -> Start:
    progress, cursor = Progress(**checkpoint.manifest["progress"]), Cursor(**checkpoint.manifest["cursor"])
    start = Start(run.blueprint.completed(saved.under("model/").read), saved, progress, cursor)
    start.records = Records(RunFolder(checkpoint.run_path).metrics_path, start.last_logged_step)
    return start


def _optimizer_rules(config: Config) -> list[tuple[str, str | None]]:
    rules = [(rule["match"], rule.get("optimizer")) for rule in config["train"]["param_groups"]]
    return rules if any(optimizer for _, optimizer in rules) else []


def _notes_on_classes(run: Run, before: Config, changes: list[str], is_same_kind: bool) -> list[str]:
    """Another class brings its own defaults, which nobody has typed."""
    old, new = flatten(before), flatten(run.config)
    nodes = [key.removesuffix("_target_") for key in old if key.endswith("._target_") and old[key] != new.get(key)]
    nodes = [each for each in nodes if each.startswith(("objective", "model"))] + ["optimizer."] * (not is_same_kind)
    lines = [each for each in changes if each.startswith(tuple(nodes))]
    if run.objective.has_reference and not is_same_kind:
        lines.append("the reference is now the weights that this fork starts from")
    return ["\n  ".join(["With its other class, this fork differs from its parent in:", *lines])] * bool(lines)


def _notes_on_spikes(saved: StoredTensors, step: int) -> list[str]:
    from lmexp.parallel.gradients.guards import FEWEST_STEPS

    lacking = FEWEST_STEPS - saved.shapes.get("spikes/loss", [0])[0]
    return [
        f"train.skip_spikes can skip nothing before step {step + lacking + 1}, since it needs {FEWEST_STEPS} steps of "
        "history, which the parent's checkpoint lacks. For an earlier spike, fork from an earlier --step, or name it "
        "in train.skip_steps."
    ] * (lacking > 0)


def _notes_on_schedules(run: Run, parent: RunFolder, start: Start, same: Callable[..., bool]) -> list[str]:
    """They all count from the parent's first step, which a user who thinks of a fresh start does not expect."""

    def rate(step: int) -> float:
        peak = values_at(run.config, step, run.steps).get("optimizer.lr", run.config["optimizer"].get("lr", 1.0))
        return float(peak * run.schedule(step))

    step, notes = start.progress.step, []
    if not same("schedule.") or run.steps != parent.provenance.get("steps"):
        for last in deque((each for each in start.records if "train/lr" in each), maxlen=1):
            if not math.isclose(last["train/lr"], rate(int(last["step"])), rel_tol=0.01):
                notes.append(
                    f"The rate jumps from {last['train/lr']:.3g} at step {last['step']:,} to {rate(step + 1):.3g} at "
                    f"step {step + 1:,}: the fork follows a schedule for all {run.steps:,} steps."
                )
    ends = {"schedule.warmup": getattr(run.schedule, "warmup", 0)}
    ends["data.phases"] = max(getattr(run.dataset.train, "phase_ends", ()), default=0)
    ends["train.batch_ramp"] = max((stage["until"] for stage in run.config["train"]["batch_ramp"] or ()), default=0)
    return notes + [
        f"This fork starts after step {step:,}, and {key} ends at step {end:,}: it counts from the parent's first step."
        for key, end in ends.items()
        if 0 < end <= step and not same(key)
    ]


def _fork(run: Run, checkpoint: Checkpoint | None, replica: int) -> Start:
    """Keeps whatever of the parent's state still has its meaning."""
    from lmexp.models.base import OBJECTIVE
    from lmexp.objectives.parameters import lent_shapes

    if checkpoint is None:
        raise UserError(f"The parent checkpoint is gone: point fork_from={run.config['fork_from']} at it.")
    parent = RunFolder(checkpoint.run_path)
    before = parent.config
    if run.steps <= checkpoint.step:
        raise UserError(
            f"The fork starts after step {checkpoint.step}, and would end at step {run.steps}: set "
            f"train.steps above {checkpoint.step}, or take an earlier --step."
        )
    changes, is_same_kind = experiment_changes(before, run.config), goes_on_from(run.config, parent)
    changes = [each for each in changes if not (is_same_kind and each.startswith("objective._target_"))]
    changed_keys = [change.partition(": ")[0] for change in changes]
    run.blueprint.check_fork(checkpoint, changed_keys)

    def same(*prefixes: str) -> bool:
        return not any(key.startswith(prefixes) for key in changed_keys)

    if before["sync"].keys() == run.config["sync"].keys() and same("sync.replicas", "sync.sparta.", "train.freeze"):
        saved = _state_of(checkpoint, replica)
    else:  # all start from the old replicas' mean
        saved = (_state_of(checkpoint, 0) | checkpoint.tensors).where(lambda name: not name.startswith("sync/"))
    regrouped = _optimizer_rules(before) != _optimizer_rules(run.config)
    if regrouped or not same("optimizer._target_", "optimizer.amsgrad", "precision", "quantize"):
        saved = saved.where(lambda name: not name.startswith("optimizer/"))
    has_other_samples = run.objective.samples and not same("objective", "data", "train.batch_size")
    if has_other_samples or not is_same_kind:
        saved = saved.where(lambda name: not name.startswith("objective/"))
    lent = {name: shape for name, shape in saved.under("model/").shapes.items() if name.startswith(OBJECTIVE)}
    if loses_lent := not is_same_kind or lent_shapes(run.spec.model) != lent:
        saved = saved.where(lambda name: not name.partition("/")[2].startswith(OBJECTIVE))
    start = _continue_from(run, checkpoint, saved)
    start.parent, start.progress.skipped_in_a_row = checkpoint, 0
    read = Parent(start.cursor, before["data"], parent.provenance["fingerprints"]["train"])
    start.cursor, start.notes = cursor_of_fork(read, run.dataset.train, run.fingerprints["train"], changed_keys)
    start.notes = [*start.notes, *_notes_on_classes(run, before, changes, is_same_kind)]
    start.notes += _notes_on_schedules(run, parent, start, same)
    start.notes += ["The objective's own parameters start afresh in this fork."] * bool(lent and loses_lent)
    start.notes += _notes_on_spikes(saved, checkpoint.step) if run.config["train"]["skip_spikes"] else []
    same_rows = start.cursor.rows == read.cursor.rows
    if not (run.config["train"]["steps"] or (same_rows and same("train.batch_size", "train.batch_ramp"))):
        raise UserError(
            "This fork changes the rows of a step, so epochs and tokens no longer say where it ends: "
            f"give train.steps, counting the parent's {checkpoint.step}."
        )
    return start
