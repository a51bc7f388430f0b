"""Tune and train each variant at several sizes, and say whether it beats the baseline, by FLOPs and by the clock."""

import shlex
from argparse import Namespace
from typing import Any

from omegaconf import DictConfig

from lmexp.commands.common import add_overrides, parser, print_json, stdout_reserved
from lmexp.commands.scaling import add_outputs, report_on
from lmexp.compare.output import check_file
from lmexp.config.composition import Composer, explained, overrides_of
from lmexp.config.hydra_compat import isolated
from lmexp.config.keys import key_of
from lmexp.config.overrides import parse, with_quotes
from lmexp.console import abbreviate, counted, say
from lmexp.errors import RunError, UserError
from lmexp.launch.session import is_leader
from lmexp.launch.sweep import Sweeper, counted_grid, runs_side_by_side, sweep_folder
from lmexp.scaling.plan import Budget
from lmexp.scaling.record import MANIFEST, FirstFormat, read_record
from lmexp.scaling.setup import PAGE, Request, Setup
from lmexp.scaling.trainer import LOG, Jobs
from lmexp.scaling.variant import merged
from lmexp.store.secrets import redact

MOST_VARIANTS, MOST_SEEDS, MOST_SIZES = 200, 50, 12
NAMING_KEYS = ["model.width", "train.steps", "optimizer.lr", "seed"]


def main(argv: list[str]) -> None:
    args = _parse(argv)
    composer, typed = Composer(args.config_dirs, quiet=not is_leader()), with_quotes(args.overrides)
    composed, plan, failed = composer.with_hydra(typed, sweep=True), None, dict[str, str]()
    with isolated(composed), explained(), stdout_reserved(args.json):
        request = _request(args, composed)
        jobs = Jobs(request.folder, NAMING_KEYS, composer.config_dirs, runs_side_by_side(composed), searches=False)
        sweeper = Sweeper(composer, composed, jobs, next(iter(request.variants.values())))
        folder = request.folder = sweeper.launchers.on_leader(lambda: request.folder)
        leads, jobs.group = sweeper.launchers.leads, folder.name
        record = sweeper.launchers.on_leader(lambda: read_record(folder))
        if isinstance(record, FirstFormat):
            _check_is_done(record, request)
        else:
            setup = Setup(request, record, sweeper, typed)
            plan = setup.as_json()
            if leads:
                say(describe(plan) + f", in {folder}\n")
            failed = {} if args.dry_run else setup.climb()
    if leads and not args.dry_run:
        report_on(folder, args.json, args.html or folder / PAGE, {"folder": str(folder), "plan": plan})
    elif leads and args.json:
        print_json({"plan": plan})
    if failed:
        raise RunError("\n".join(f"{name} has no verdict: {why}" for name, why in failed.items()))


def _parse(argv: list[str]) -> Namespace:
    command = parser("ladder", __doc__)
    command.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="OVERRIDES",
        help="a variant's changes to the baseline, in one string; may repeat. To compare the values of one key, "
        "list them in an override instead, as in optimizer=adamw,muon. The first value is the baseline's",
    )
    budget = command.add_mutually_exclusive_group()
    budget.add_argument(
        "--minutes", type=float, metavar="N", help="the time for all runs together, on this hardware; default: 10"
    )
    budget.add_argument(
        "--budget", type=float, metavar="FLOPS", help="the training FLOPs of all runs together, in place of --minutes"
    )
    command.add_argument(
        "--sizes", type=int, metavar="N", help="the most model sizes to train; by default the plan aims for three"
    )
    command.add_argument("--dry-run", action="store_true", help="check the plan and print it, but keep no run")
    add_outputs(command)
    add_overrides(command)
    args = command.parse_args(argv)
    if args.budget is not None and not 0 < args.budget < 1e27:
        raise UserError(f"--budget is a number of FLOPs, such as 1e15, and is {args.budget:g}.")
    if args.minutes is not None and not 0 < args.minutes < 1e6:
        raise UserError(f"--minutes is above 0 and below a million, and is {args.minutes:g}.")
    if args.sizes is not None and not 1 <= args.sizes <= MOST_SIZES:
        raise UserError(f"A ladder has 1 to {MOST_SIZES} sizes, and --sizes is {args.sizes}.")
    if args.html:
        check_file("--html", args.html)
    return args


def _request(args: Namespace, composed: DictConfig) -> Request:
    overrides = parse(overrides_of(composed.hydra))
    keys = [key_of(each.get_key_element()) for each in overrides]
    swept = [key for key, each in zip(keys, overrides, strict=True) if each.is_sweep_override()]
    if "run.dir" in swept:
        raise UserError("run.dir is the one folder that holds the ladder: give a single value.")
    grid = counted_grid([each for key, each in zip(keys, overrides, strict=True) if key not in ("seed", "run.dir")])
    seeds = counted_grid([each for key, each in zip(keys, overrides, strict=True) if key == "seed"])
    if len(seeds) > MOST_SEEDS or len(grid) + len(args.variant) > MOST_VARIANTS:
        raise UserError(f"A ladder takes at most {MOST_SEEDS} seeds, and {MOST_VARIANTS} variants in one command.")
    named = {" ".join(each for each in job if key_of(each) in swept) or "baseline": job for job in grid}
    baseline = next(iter(named))
    for added in map(_overrides_in, args.variant):
        if " ".join(added) != baseline:
            named[" ".join(added)] = merged(grid[0], added)
    folder = sweep_folder(composed.run.dir, "ladder_")
    if args.html and args.html.resolve() in (folder.resolve() / name for name in ("", MANIFEST, LOG)):
        raise UserError(f"The ladder itself writes {args.html}: give --html another file.")
    check_file("--html", args.html or folder / PAGE)
    budget = Budget(args.budget, "FLOPs") if args.budget else args.minutes and Budget(args.minutes, "minutes")
    return Request({redact(name): job for name, job in named.items()}, seeds, budget, args.sizes, folder)


def _overrides_in(variant: str) -> list[str]:
    try:
        overrides = with_quotes(shlex.split(variant))
    except ValueError as error:
        raise UserError(f"Cannot read --variant {variant!r}: {str(error).lower()}.") from None
    if not overrides or any(key_of(each).startswith(("seed", "run.", "hydra")) for each in overrides):
        raise UserError(f"--variant {variant!r} must change the experiment, and not its seed, run keys or launcher.")
    return overrides


def _check_is_done(record: FirstFormat, request: Request) -> None:
    if not record.complete or list(request.variants) != [each.name for each in record.variants]:
        raise UserError(
            f"An earlier release planned the ladder in {request.folder}, and its runs cannot be paired with new ones. "
            "`lmexp scaling` reads those that it has. To train more, choose another run.dir."
        )


def _heads(model: dict[str, Any]) -> str:
    return f", {counted(model['heads'], 'head')}" if model["heads"] else ""


def describe(plan: dict[str, Any]) -> str:
    baseline, *others = plan["variants"]
    lines = [f"{baseline['name']}, against {counted(len(others), 'variant')}, by {plan['metric']}"]
    lines += [
        f"  width {model['width']}{_heads(model)}: {abbreviate(model['parameters'])} parameters, "
        f"{abbreviate(model['tokens'][-1])} tokens in {model['steps'][-1]:,} steps, {len(model['seeds'])} seeds"
        for model in baseline["models"]
    ]
    if len(baseline["models"]) == 1:
        lines.append(f"One size shows no trend with size. That takes {plan['second_size']}.")
    elif plan["is_short_of_data"]:
        lines.append("A larger size would need more data.")
    if plan["spare_budget"]:
        lines.append(f"What this leaves of {plan['spare_budget']} may buy more seeds or a larger size.")
    minutes = f", or {plan['minutes']:.3g} minutes" if plan["minutes"] else ""
    return "\n".join([*lines, f"About {plan['runs']} runs and {plan['flops']:.2g} FLOPs{minutes}"])
