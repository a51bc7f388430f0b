"""The finished runs that a law is fitted to: from a table, a ladder, or any folder of runs."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.compare.measurement import check_alike
from lmexp.compare.settings import identity, label
from lmexp.compare.trials import Trial, find_trials
from lmexp.compare.versions import DATA, differing
from lmexp.config.keys import experiment_of, flatten, key_of
from lmexp.console import counted
from lmexp.data.io.readers import file_records
from lmexp.data.io.record import Record
from lmexp.errors import UserError
from lmexp.store import RunFolder
from lmexp.store.files import check_format, reading

MANIFEST = "ladder.json"
METRIC = "val/loss"
# What places a run on its variant's curve, and what is tuned for each place.
SHAPE_KEYS = tuple(f"model.{key}" for key in ("heads", "kv_heads", "head_width", "mlp_width"))
SCALE_KEYS = (
    *SHAPE_KEYS,
    "model.width",
    "model.layers",
    "train.steps",
    "train.tokens",
    "train.epochs",
    "fork_from",
    "seed",
)
TUNED_KEYS = ("optimizer.lr", "optimizer.adamw.lr", "train.batch_size", "schedule.warmup_steps")


class Point(NamedTuple):
    variant: str
    parameters: float
    tokens: float
    loss: float
    flops: float
    lineage: str | None = None  # the same for runs that began as one


def read_points(source: str | Path) -> tuple[list[Point], list[str]]:
    """With warnings of what was left out."""
    source = Path(source).expanduser()
    if source.is_file():
        return _table_points(source), []
    if not source.is_dir():
        raise UserError(f"{source} does not exist: name a ladder's folder, a folder of runs, or a CSV file.")
    if (source / MANIFEST).is_file():
        return _ladder_points(source)
    trials, warnings = find_trials([source])
    trials.sort(key=lambda trial: trial.provenance["time"])
    return _run_points(_variants_of(trials), warnings)


def _table_points(file: Path) -> list[Point]:
    if file.suffix.lower() != ".csv":
        raise UserError(f"{file} is not a .csv file, with the columns parameters, tokens, loss and perhaps variant.")
    points, spellings = [], dict[str, str]()
    for record in file_records(str(file)):
        parameters, tokens, loss = (_number(record, name) for name in ("parameters", "tokens", "loss"))
        variant = record.get("variant")
        if variant is not None and not variant.strip():
            raise record.error("the variant is empty: name it, or take the column out.")
        name = (variant or "baseline").strip()
        points.append(
            Point(spellings.setdefault(name.casefold(), name), parameters, tokens, loss, 6 * parameters * tokens)
        )
    if not points:
        raise UserError(f"{file} has no rows.")
    return points


def _number(record: Record, name: str) -> float:
    text = record.require(name, "A table needs parameters, tokens and loss.")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 < value < 1e30:
        raise record.error(f"{name} is {text!r}, and must be a positive number, written as in 1250000, 2.5 or 1.2e9.")
    return value


def _ladder_points(folder: Path) -> tuple[list[Point], list[str]]:
    try:
        with reading(folder / MANIFEST):
            manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format(manifest, folder)
        listed = {each["name"]: [folder / run for run in each["runs"]] for each in manifest["variants"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder / MANIFEST} is damaged: repeat the ladder's command, which writes it again."
        ) from None
    variants, warnings = {}, list(manifest["warnings"])
    for name, runs in listed.items():
        if present := [run for run in runs if RunFolder(run).started]:
            variants[name], problems = find_trials(present)
            warnings += problems
    if not manifest["complete"] or not all(RunFolder(run).started for runs in listed.values() for run in runs):
        warnings.append("The ladder lacks some of its runs: repeat its command to train them.")
    return _run_points(variants, warnings)


def _variants_of(trials: list[Trial]) -> dict[str, list[Trial]]:
    """Runs that differ in more than their scale and tuning, each named by a few settings that tell it apart."""
    edited = [name for name in differing([trial.code for trial in trials]) if name != "lmexp"]
    settings = [
        {key: value for key, value in experiment_of(trial.config).items() if key not in (*SCALE_KEYS, *TUNED_KEYS)}
        | {name: trial.code[name] for name in edited}
        | {DATA: trial.data.get("train")}
        for trial in trials
    ]
    typed = {key_of(each) for trial in trials for each in trial.provenance["overrides"]}
    keys = sorted(
        {key for each in settings for key in each},
        key=lambda key: (not key.endswith("_target_"), key not in typed, key == DATA, key),
    )
    telling: list[str] = []
    for key in keys:
        if _kinds(settings, [*telling, key]) > _kinds(settings, telling):
            telling.append(key)
    variants = defaultdict(list)
    for trial, own in zip(trials, settings, strict=True):
        variants[label({key: own.get(key) for key in telling})].append(trial)
    return variants


def _kinds(settings: list[dict[str, Any]], keys: Sequence[str]) -> int:
    return len({identity([each.get(key) for key in keys]) for each in settings})


def _run_points(variants: dict[str, list[Trial]], warnings: list[str]) -> tuple[list[Point], list[str]]:
    trials = [trial for own in variants.values() for trial in own]
    usable = [trial for trial in trials if trial.counts(METRIC) and trial.provenance.get("parameters")]
    if left_out := [trial for trial in trials if trial not in usable]:
        warnings.append(
            f"Left out {counted(len(left_out), 'run')} without a finished schedule, a {METRIC} or a count of "
            f"parameters, such as {left_out[0].name} ({left_out[0].status})."
        )
    if not usable:
        raise UserError(" ".join(["No run can be fitted.", *warnings]))
    measured = {str(each.folder): (each.config, each.data) for each in usable}
    check_alike(measured, METRIC, "Give a folder with the runs of one line.")
    if (epochs := max(trial.value("epoch") or 0 for trial in usable)) > 1:
        warnings.append(f"The longest run reads its data {epochs:.3g} times, and the law is one for fresh tokens.")
    points = []
    for name, own in variants.items():
        _check_one_shape_a_size(own)
        tokens = _tokens_of([trial for trial in own if trial in usable])
        best = _best_tuned(tokens)
        points += [_point(name, trial, tokens[trial], trials) for trial in best]
        if len(best) < len(tokens):
            warnings.append(f"Where {name} has several tunings at one size and length, the best is used.")
    return points, warnings


def _check_one_shape_a_size(trials: list[Trial]) -> None:
    """Heads and the MLP grow with a model, so only here does it show that they are what is being compared."""
    first: dict[tuple, Trial] = {}
    for trial in trials:
        flat = flatten(trial.config)
        other = first.setdefault((flat.get("model.width"), flat.get("model.layers")), trial)
        if keys := [key for key in SHAPE_KEYS if flat.get(key) != flatten(other.config).get(key)]:
            raise UserError(
                f"{other.name} and {trial.name} have one width and depth, and differ in {keys[0]}, so they lie on "
                "different curves. Compare such shapes with `lmexp ladder`, or name their variants in a CSV."
            )


def _tokens_of(trials: list[Trial]) -> dict[Trial, float]:
    """Runs of as many rows differ only by their padding, and are of one length."""
    alike = defaultdict(list)
    for trial in trials:
        alike[trial.last["rows"]].append(trial.last["tokens"])
    return {trial: statistics.fmean(alike[trial.last["rows"]]) for trial in trials}


def _best_tuned(tokens: dict[Trial, float]) -> list[Trial]:
    cells: dict[tuple, dict[str, dict[int, Trial]]] = defaultdict(lambda: defaultdict(dict))
    for trial in tokens:
        tuning = identity([experiment_of(trial.config).get(key) for key in TUNED_KEYS])
        cells[trial.provenance["parameters"]["total"], tokens[trial]][tuning][trial.seed] = trial
    chosen = (
        min(cell.values(), key=lambda seeds: statistics.fmean(each.last[METRIC] for each in seeds.values()))
        for cell in cells.values()
    )
    return [trial for seeds in chosen for trial in seeds.values()]


def _point(variant: str, trial: Trial, tokens: float, others: list[Trial]) -> Point:
    parameters = trial.provenance["parameters"]["total"]
    by_id, lineage = {each.provenance["id"]: each for each in others}, trial.provenance["id"]
    while lineage in by_id and (parent := by_id.pop(lineage).provenance["parent"]):
        lineage = parent["id"]
    flops = RunFolder(trial.folder).flops(tokens) or 6 * parameters * tokens
    return Point(variant, parameters, tokens, trial.last[METRIC], flops, lineage)
