"""What differs between two runs, and where their curves part."""

import difflib
import math
from typing import Any

from lmexp.config.keys import changed_values, flatten
from lmexp.config.stored import checked_config
from lmexp.store import RunFolder
from lmexp.store.code import copy_path
from lmexp.store.folder import RunResult
from lmexp.store.kept import WEIGHTS_IN, with_originals

ROUNDING = 1e-5  # a relative difference that a layout may cause in fp32
NAMES = ("run.dir", "run.name")


def diff_runs(first: RunFolder, second: RunFolder, tolerance: float = ROUNDING) -> dict[str, Any]:
    runs = first, second
    config = changed_values(*(flatten(with_originals(checked_config(run))) for run in runs))
    report = {"config": {key: values for key, values in config.items() if key not in NAMES}}
    data = changed_values(*(run.provenance["fingerprints"] for run in runs))
    report["data"] = {key: both for key, both in data.items() if all(both) or not key.startswith(WEIGHTS_IN)}
    for topic in ("code", "packages", "hardware"):
        report[topic] = changed_values(*(_of_all_attempts(run, topic) for run in runs))
    report["code"] |= changed_values(*({"git commit": (run.provenance["git"] or {}).get("commit")} for run in runs))
    validates_alike = "validation" not in report["data"] and "eval.loss.limit" not in config
    points = _shared_points(first, second, ["train/loss", *["val/loss"] * validates_alike])
    inexact = [point for point in points if point["values"][0] != point["values"][1]]
    gaps = [_relative_gap(*point["values"]) for point in inexact]
    parting = next((point for point, gap in zip(inexact, gaps, strict=True) if gap > tolerance), None)
    return report | {
        "endings": [{"status": result.status, "step": result.step} for result in map(RunResult.read, runs)],
        "patch": _patch(first, second),
        "compared_steps": len({point["step"] for point in points}),
        "first_step": parting and parting["step"],
        "first_difference": parting,
        "first_inexact_step": inexact[0]["step"] if inexact else None,
        "largest_difference": max(gaps, default=0.0) if all(map(math.isfinite, gaps)) else None,
    }


def _of_all_attempts(run: RunFolder, topic: str) -> dict[str, Any]:
    """A value that changed at a resume is the list of those that it had."""
    attempts = [each.get(topic, {}) for each in (run.provenance, *run.provenance["resumes"])]
    keys = dict.fromkeys(key for each in attempts for key in each)
    had = {key: list(dict.fromkeys(each[key] for each in attempts if key in each)) for key in keys}
    return {key: values if len(values) > 1 else values[0] for key, values in had.items()}


def _shared_points(first: RunFolder, second: RunFolder, metrics: list[str]) -> list[dict[str, Any]]:
    theirs = {record["step"]: record for record in second.metrics()}
    return [
        {"step": record["step"], "metric": metric, "values": [record[metric], theirs[record["step"]][metric]]}
        for record in first.metrics()
        for metric in metrics
        if metric in record and metric in theirs.get(record["step"], {})
    ]


def _relative_gap(one: float | None, other: float | None) -> float:
    """None stands for a value that was not finite."""
    return math.inf if one is None or other is None else abs(one - other) / max(abs(one), abs(other))


def _patch(first: RunFolder, second: RunFolder) -> str:
    """Of the user's files that both runs keep a copy of."""
    copies = [copy_path(run.path, run.own_code()) for run in (first, second)]
    lines: list[str] = []
    for name in sorted(first.own_code().keys() & second.own_code().keys()):
        if all((copy / name).is_file() for copy in copies):
            before, after = ((copy / name).read_text("utf-8-sig", "replace").splitlines() for copy in copies)
            lines += difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")
    return "\n".join(lines)
