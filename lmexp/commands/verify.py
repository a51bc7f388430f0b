"""Shrink your experiment, and show that each layout, and a resume, train the same model."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmexp.commands.common import add_json, add_overrides, parser, print_json, redirected
from lmexp.config import Config, compose
from lmexp.console import counted, say
from lmexp.errors import RunError, UserError
from lmexp.launch.jobs import make_run
from lmexp.launch.verification import (
    TOLERANCES,
    Case,
    Report,
    check,
    device_cases,
    layout_cases,
    on_devices_of,
    train_reference,
)
from lmexp.run.shrinking import STEPS, shrink

DEVICE_ONLY = ["precision", "compile"]


def main(argv: list[str]) -> None:
    args = _parse(argv)
    config = compose(args.overrides, args.config_dirs)
    if args.on_device:
        real = make_run(config)
        shrunk, notes = shrink(config, real.processes)
        tested, cases = on_devices_of(real, shrunk), device_cases(real)
        devices = counted(real.processes, f"{real.hardware.device_type} rank")
        notes.append(f"Each case runs on {devices}. The real run's precision is {real.config['precision']}.")
    else:
        shrunk, notes = shrink(config)
        tested, cases = shrunk, layout_cases()
    show: Callable[[str], None] = (lambda line: None) if args.json else say
    show("\n".join([*notes, f"Largest relative difference from one CPU process in fp32, over {STEPS} steps:"]))
    show(f"{'':<22}" + "".join(f"{name:>11}" for name in TOLERANCES))
    reports = {}
    with _scratch_folder(config, args.on_device) as scratch:
        with _silenced():
            reference = train_reference(shrunk, scratch / "reference")
        for name in dict.fromkeys(args.only or cases):
            with _silenced():
                reports[name] = check(tested, cases[name], scratch / name, reference)
            show(f"{name:<22}{_describe(cases[name], reports[name])}")
    problem = _problem(reports)
    if args.json:
        print_json({"ok": not problem, "tolerances": TOLERANCES, "cases": reports, "notes": notes})
    if problem:
        raise problem
    show("Every case that applies trains the same model.")


def _parse(argv: list[str]) -> argparse.Namespace:
    command = parser("verify", __doc__)
    command.add_argument("--on-device", action="store_true", help="use the devices and nodes of the real run")
    names = [*layout_cases(), *DEVICE_ONLY]
    command.add_argument("--only", action="append", choices=names, help="run just this case; may repeat")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    if not args.on_device and (named := [name for name in args.only or [] if name in DEVICE_ONLY]):
        raise UserError(f"--only {named[0]} needs --on-device.")
    return args


def _problem(reports: dict[str, Report]) -> Exception | None:
    if failed := [name for name, report in reports.items() if report["status"] in ("mismatch", "failed")]:
        return RunError(f"These cases do not train the same model as one process: {', '.join(failed)}.")
    if all(report["status"] == "skipped" for report in reports.values()):
        return UserError("Nothing was verified, since every case was skipped: see the reasons, or name other cases.")
    return None


def _describe(case: Case, report: Report) -> str:
    if "reason" in report:
        return f"  {report['status']}: {report['reason']}"
    looser = "" if case.tolerances == TOLERANCES else f" (tolerances {', '.join(map(str, case.tolerances.values()))})"
    return "".join(f"{report[name]:>11.1e}" for name in TOLERANCES) + f"  {report['status']}{looser}"


@contextmanager
def _scratch_folder(config: Config, on_device: bool) -> Iterator[Path]:
    """On devices it lies beside the real run's folder, where every node must be able to see it."""
    parent = Path(str(config["run"]["dir"] or "runs/run")).expanduser().absolute().parent
    parent = next(each for each in (parent, *parent.parents) if each.is_dir())
    try:
        scratch = tempfile.TemporaryDirectory(prefix="lmexp-verify-", dir=parent if on_device else None)
    except OSError as error:
        raise UserError(f"Cannot write to {parent}: {error.strerror}. Choose another run.dir.") from None
    with scratch:
        yield Path(scratch.name)


@contextmanager
def _silenced() -> Iterator[None]:
    with Path(os.devnull).open("w") as nowhere, redirected(1, nowhere.fileno()), redirected(2, nowhere.fileno()):
        yield
