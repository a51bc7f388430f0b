"""Read the results of a table, a ladder, or any folder of runs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from lmexp.compare.measurement import LOSS, check_alike, comparable
from lmexp.compare.settings import DATA, differing, grouped, identity, label
from lmexp.compare.trials import Trial, trials_to_judge
from lmexp.config.keys import experiment_of, flatten, key_of
from lmexp.console import counted
from lmexp.errors import UserError
from lmexp.scaling.record import FirstFormat, Record, read_record
from lmexp.scaling.results import Point, Results, badness, passes_warning
from lmexp.scaling.table import table_results
from lmexp.scaling.tuning import Tuning, tuned
from lmexp.store import RunFolder

# What places a run on its variant's curve, and what is tuned for each place.
SHAPE_KEYS = tuple(f"model.{key}" for key in ("heads", "kv_heads", "head_width", "mlp_width"))
LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs", "fork_from")
SCALE_KEYS = (*SHAPE_KEYS, *LENGTH_KEYS, "model.width", "model.layers", "seed")
TUNED_KEYS = ("optimizer.lr", "optimizer.adamw.lr", "train.batch_size", "schedule.warmup_steps")


def read_results(source: str | Path) -> Results:
    source = Path(source).expanduser()
    if source.is_file():
        return table_results(source)
    if not source.is_dir():
        raise UserError(f"{source} does not exist: name a ladder's folder, a folder of runs, or a CSV file.")
    if record := read_record(source):
        return record.results() if isinstance(record, Record) else _first_format_results(source, record)
    trials, warnings = trials_to_judge([source])
    trials.sort(key=lambda trial: trial.provenance["time"])
    return _run_results(_variants_of(trials), warnings)


def _first_format_results(folder: Path, record: FirstFormat) -> Results:
    """Such a ladder took the best rate of a coarse grid, at another size and length than it judges."""
    listed = {each.name: [folder / run for run in each.runs] for each in record.variants}
    variants, warnings = {}, list(record.warnings)
    for name, runs in listed.items():
        if present := [run for run in runs if RunFolder(run).started]:
            variants[name], problems = trials_to_judge(present)
            warnings += problems
    if not record.complete or not all(RunFolder(run).started for runs in listed.values() for run in runs):
        warnings.append("The ladder lacks some of its runs.")
    results = _run_results(variants, warnings)
    ranks = {name: sorted({each.parameters for each in own}) for name, own in results.by_variant.items()}
    points = [each._replace(size=ranks[each.variant].index(each.parameters)) for each in results.points]
    tunings: dict[tuple[str, Hashable], Tuning] = {}
    for each in record.variants:
        if tuning := tuned({math.log2(one["optimizer.lr"] or 1): badness(one[LOSS], LOSS) for one in each.tuning}):
            tunings |= {(each.name, size): tuning._replace(miss=1) for size in range(len(ranks.get(each.name, ())))}
    return replace(results, points=points, names=list(listed), tunings=tunings, is_ladder=True)


def _variants_of(trials: list[Trial]) -> dict[str, list[Trial]]:
    """Runs that differ in more than their scale and tuning, each named by a few settings that tell it apart."""
    edited = [name for name in differing([trial.code for trial in trials]) if name != "lmexp"]
    settings = {
        trial: {key: value for key, value in experiment_of(trial.config).items() if key not in SCALE_KEYS + TUNED_KEYS}
        | {name: trial.code[name] for name in edited}
        | {DATA: trial.data.get("train")}
        for trial in trials
    }
    typed = {key_of(each) for trial in trials for each in trial.provenance["overrides"]}
    keys = {key for each in settings.values() for key in each}

    def split_by(keys: list[str]) -> dict[str, list[Trial]]:
        return grouped(trials, lambda trial: label({key: settings[trial].get(key) for key in keys}))

    telling: list[str] = []
    for key in sorted(keys, key=lambda key: (not key.endswith("_target_"), key not in typed, key == DATA, key)):
        if len(split_by([*telling, key])) > len(split_by(telling)):
            telling.append(key)
    return split_by(telling)


def _run_results(variants: dict[str, list[Trial]], warnings: list[str]) -> Results:
    trials = [trial for own in variants.values() for trial in own]
    metric, *others = {trial.config["run"]["metric"] or LOSS for trial in trials} or [LOSS]
    metric = comparable(LOSS if others else metric, (trial.data.get("tokenizer") for trial in trials))
    usable = {trial for trial in trials if trial.counts(metric) and trial.provenance.get("parameters")}
    if left_out := [trial for trial in trials if trial not in usable]:
        warnings.append(
            f"Left out {counted(len(left_out), 'run')} without a finished schedule, a {metric} or a count of "
            f"parameters, such as {left_out[0].name} ({left_out[0].status})."
        )
    if not usable:
        raise UserError(" ".join(["No run can be fitted.", *warnings]))
    measured = {str(each.folder): (each.config, each.measured) for each in trials if each in usable}
    check_alike(measured, metric, "Give a folder with the runs of one line.")
    warnings += passes_warning(max(trial.value("epoch") or 0 for trial in usable))
    points, unstable = [], set[str]()
    for name, own in variants.items():
        _check_one_shape_a_size(own)
        tokens = _tokens_of([trial for trial in own if trial in usable])
        best = _best_tuned(tokens, metric)
        points += [_point(name, trial, tokens[trial], metric) for trial in best]
        unstable |= {name for trial in own if trial.status == "diverged" and not _is_outdone(trial, best)}
        if len(best) < len(tokens):
            warnings.append(f"Where {name} has several tunings at one size and length, the best is used.")
    return Results(points, metric, warnings, unstable=unstable).without_blow_ups()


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
    alike = grouped(trials, lambda trial: trial.last["rows"])
    return {trial: statistics.fmean(each.last["tokens"] for each in alike[trial.last["rows"]]) for trial in trials}


def _best_tuned(tokens: dict[Trial, float], metric: str) -> list[Trial]:
    cells: dict[tuple, dict[str, dict[int, Trial]]] = defaultdict(lambda: defaultdict(dict))
    for trial in tokens:
        cells[trial.provenance["parameters"]["total"], tokens[trial]][_tuning(trial)][trial.seed] = trial

    def mean(seeds: dict[int, Trial]) -> float:
        return statistics.fmean(badness(each.last[metric], metric) for each in seeds.values())

    return [trial for cell in cells.values() for trial in min(cell.values(), key=mean).values()]


def _tuning(trial: Trial) -> str:
    return identity([experiment_of(trial.config).get(key) for key in TUNED_KEYS])


def _is_outdone(trial: Trial, best: list[Trial]) -> bool:
    """Whether its size is judged at another tuning, as after a sweep whose highest rate diverged."""
    tunings = {_tuning(each) for each in best if each.provenance["parameters"] == trial.provenance.get("parameters")}
    return bool(tunings) and _tuning(trial) not in tunings


def _point(variant: str, trial: Trial, tokens: float, metric: str) -> Point:
    """Without seconds, since the host may have been busier during one run than during another."""
    parameters, model = trial.provenance["parameters"]["total"], trial.config["model"]
    flops = RunFolder(trial.folder).flops(tokens) or 6 * parameters * tokens
    size = (model["width"], model.get("layers")) if "width" in model else parameters
    return Point(variant, parameters, tokens, trial.last[metric], flops, trial.seed, size)
