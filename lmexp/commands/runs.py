"""List the runs in or below a folder: status, step, last metric, and the settings in which they differ."""

import os
import re
from datetime import datetime
from typing import Any

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare.output import Cells, print_report
from lmexp.compare.report import number
from lmexp.compare.settings import distinguish, label, show
from lmexp.compare.trials import Trial, find_trials
from lmexp.console import abbreviate, warn
from lmexp.store import RunFolder


def main(argv: list[str]) -> None:
    command = parser("runs", __doc__)
    command.add_argument("folder", metavar="DIR", nargs="?", default="runs", help="the folder to search; default: runs")
    command.add_argument("--metric", help="the metric to show; default: each run's run.metric, or else its train/loss")
    add_json(command)
    args = command.parse_args(argv)
    runs = list_runs(args.folder, args.metric)
    if args.json:
        print_json({"runs": runs})
    else:
        print_runs(runs)


def list_runs(folder: str, metric: str | None = None) -> list[dict[str, Any]]:
    """Oldest first."""
    trials, problems = find_trials([folder])
    for problem in problems:
        warn(problem)
    trials.sort(key=lambda trial: datetime.fromisoformat(trial.provenance["time"]))
    several_seeds = len({trial.seed for trial in trials}) > 1
    return [
        _describe(trial, metric) | {"differs": settings | ({"seed": trial.seed} if several_seeds else {})}
        for trial, settings in distinguish(trials)[0].items()
    ]


def _describe(trial: Trial, metric: str | None) -> dict[str, Any]:
    folder, own_metric = RunFolder(trial.folder), trial.config["run"]["metric"]
    metric = metric or (own_metric if own_metric in trial.last else "train/loss")
    last = trial.records[-1] if trial.records else {}
    return {
        "path": str(trial.folder),
        "fork_from": trial.config.get("fork_from"),
        "status": folder.status,
        "step": (folder.result or last).get("step", 0),
        "metric": metric,
        "value": trial.value(metric),
        "parameters": trial.provenance.get("parameters"),
        "flops": folder.flops(last.get("tokens", 0)),
    }


def _short(value: Any) -> Any:
    """Paths are relative to the working folder, where that is shorter."""
    if isinstance(value, list):
        return list(map(_short, value))
    return min(value, os.path.relpath(value), key=len) if isinstance(value, str) and value.startswith("/") else value


def print_runs(runs: list[dict[str, Any]]) -> None:
    def row(run: dict[str, Any]) -> list[str]:
        path = _short(run["path"])
        score = "" if run["value"] is None else f"{show(run['metric'])} {number(run['value'])}"
        size = abbreviate(run["parameters"]["total"]) if run["parameters"] else ""
        # A setting that the path spells, as that of a sweep's job does, is not repeated.
        named = [each.removesuffix(".0") for each in re.split("[/,]", path)]
        settings = {"fork_from": run["fork_from"]} | run["differs"]  # also where all are forks of one checkpoint
        given = [label({key: _short(value)}) for key, value in settings.items() if value not in (None, [])]
        differs = " ".join(each for each in given if each not in named)
        return [show(path), show(run["status"]), f"{run['step']:,}", score, size, differs]

    header, *rows = ["run", "status", "step", "last", "parameters", "differs"], *map(row, runs)
    if any(each[-1] for each in rows):
        print_report([Cells(header, rows, texts=1)])
    else:
        print_report([Cells(header[:-1], [each[:-1] for each in rows])])
