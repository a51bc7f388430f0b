"""Train again from a frozen config, and say what differs from the original."""

import sys
from pathlib import Path
from typing import Any

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.config.keys import differences, flatten
from lmexp.config.schema import check_plain_keys
from lmexp.config.stored import experiment_changes
from lmexp.console import counted, say
from lmexp.contracts import Metrics
from lmexp.errors import UserError
from lmexp.launch import jobs
from lmexp.launch.inheriting import inherited_config
from lmexp.launch.session import is_leader
from lmexp.run.opening import Origin, derived_origin
from lmexp.store import RunFolder, is_run
from lmexp.store.files import read_yaml
from lmexp.store.migration import migrate
from lmexp.weights.own_code import runnable_config

NOT_ARITHMETIC = ("perf/", "sync/bytes")


def main(argv: list[str]) -> None:
    command = parser("reproduce", __doc__)
    command.add_argument("source", metavar="RUN_OR_YAML", help="a run's folder, or its config.yaml")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    source = Path(args.source)
    original = _original_run(source)
    frozen = runnable_config(original, args.config_dirs) if original else check_plain_keys(migrate(read_yaml(source)))
    config = inherited_config(
        frozen, args.overrides, args.config_dirs, run_dir=None, stop_at=frozen["train"]["stop_at"]
    )
    if original and config["run"]["dir"] and Path(config["run"]["dir"]).resolve() == original.path.resolve():
        raise UserError("run.dir is the original's own folder: give the new run another one.")
    origin = derived_origin(original, args.overrides) if original else Origin(args.overrides)
    with stdout_reserved(args.json):
        outcome = jobs.train(config, origin)
    if not is_leader():
        return
    report = {"folder": outcome["folder"], "status": outcome["status"]}
    if original:
        report |= compare_with_original(original, RunFolder(outcome["folder"]))
    if args.json:
        print_json(report)
    else:
        say(describe(report))
    if outcome["status"] == "diverged":
        sys.exit(1)


def _original_run(source: Path) -> RunFolder | None:
    """None for a config that has been taken out of its run."""
    if not source.exists():
        raise UserError(f"{source} does not exist: give a run's folder, or its config.yaml.")
    if source.name == "config.yaml" and is_run(source.parent):
        return RunFolder(source.parent)
    return RunFolder(source) if source.is_dir() else None


def compare_with_original(original: RunFolder, repeat: RunFolder) -> dict[str, Any]:
    before, after = original.provenance, repeat.provenance
    changes = {"experiment": experiment_changes(original.config, repeat.config)}
    before, after = (side | {"git": {"commit": (side["git"] or {}).get("commit")}} for side in (before, after))
    topics = {"data": ["fingerprints"], "code": ["code", "git"], "packages": ["packages"], "hardware": ["hardware"]}
    for topic, keys in topics.items():
        changes[topic] = differences(*(flatten({key: side[key] or {} for key in keys}) for side in (before, after)))
    copied_steps = (before["parent"] or {}).get("step", 0)  # a fork takes these from its parent
    repeated = {record["step"]: record for record in repeat.metrics() if record["step"] > copied_steps}
    pairs = [(record, repeated[record["step"]]) for record in original.metrics() if record["step"] in repeated]
    first = next(filter(None, (_difference(*pair) for pair in pairs)), None)
    return {"compared_steps": len(pairs), "first_difference": first, "changes": changes}


def _difference(before: Metrics, after: Metrics) -> dict[str, Any] | None:
    for key, value in before.items():
        if not key.startswith(NOT_ARITHMETIC) and after.get(key, value) != value:
            return {"step": before["step"], "metric": key, "original": value, "repeated": after[key]}
    return None


def describe(report: dict[str, Any]) -> str:
    lines = [f"\n{report['folder']}: {report['status']}."]
    if first := report.get("first_difference"):
        lines.append("First difference at step {step}: {metric} was {original!r}, and is {repeated!r}.".format(**first))
    elif compared := report.get("compared_steps"):
        steps = counted(compared, "step")
        lines.append(f"Over {steps} trained again and logged, the metrics are identical to the original's.")
    else:
        lines.append("There are no earlier metrics to compare with.")
    for topic, changes in report.get("changes", {}).items():
        lines += [f"Changed {topic}:", *(f"  {change}" for change in changes)] if changes else []
    return "\n".join(lines)
