"""Arguments and output, as the commands share them."""
# pathlib raises on a name that is too long, or on an unknown user's home.
# ruff: noqa: PTH111, PTH112

import argparse
import os
import sys
from contextlib import AbstractContextManager
from typing import Any

from lmexp.console import redirected
from lmexp.contracts import Sampling
from lmexp.errors import UserError
from lmexp.store.files import to_json
from lmexp.store.folder import Step, is_run

RUN, MODEL = "a run's folder", "a run, a Hugging Face folder or a hub name"


class Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags may stand anywhere among the overrides."""
        return self.parse_intermixed_args(args, namespace)


def parser(name: str, doc: str | None) -> Parser:
    return Parser(prog=f"lmexp {name}", description=doc)


def add_overrides(command: argparse.ArgumentParser) -> None:
    command.add_argument("overrides", nargs="*", help="changes to the config, as key=value or group=option")
    command.add_argument(
        "--config-dir",
        "-cd",
        dest="config_dirs",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own YAML and Python files; may repeat",
    )


def add_models(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=f"{MODEL}. Further models may follow, to compare them")
    add_overrides(command)


def models_of(args: argparse.Namespace) -> tuple[list[tuple[str, Step]], list[str]]:
    """Each model with its `--step`, and the overrides. A sweep's folders have an `=` in their names too."""
    models, overrides = [args.model], list[str]()
    for word in args.overrides:
        is_model = os.path.isdir(os.path.expanduser(word)) or not ("=" in word or word.startswith("~"))
        (models if is_model else overrides).append(word)
    runs = [model for model in models if is_run(os.path.expanduser(model))] or models
    return [(model, args.step if model in runs else None) for model in models], overrides


def add_sampling(command: argparse.ArgumentParser) -> None:
    command.add_argument("--max-tokens", type=int, default=200, help="the most tokens to write; default: %(default)s")
    command.add_argument(
        "--temperature",
        type=float,
        default=0.8,
        help="the sampling temperature; 0 takes the likeliest token; default: %(default)s",
    )
    command.add_argument(
        "--top-k",
        type=int,
        default=50,
        help="sample from this many of the likeliest tokens, or from all if 0; default: %(default)s",
    )
    command.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        help="sample from the likeliest tokens that together have this probability; default: %(default)s",
    )
    command.add_argument("--stop", action="append", default=[], help="end the text before this string; may repeat")
    command.add_argument("--seed", type=int, default=0, help="the random seed of sampling; default: %(default)s")


def sampling_of(args: argparse.Namespace) -> Sampling:
    numbers = {key: vars(args)[key] for key in ("max_tokens", "temperature", "top_k", "seed")}
    for key, value in numbers.items():
        if not 0 <= value <= sys.maxsize:
            raise UserError(f"--{key.replace('_', '-')} must be between 0 and 2^63, and is {value}.")
    return Sampling(**numbers, top_p=args.top_p, stop=args.stop)


def add_step(command: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        return text if text == "best" else int(text)

    command.add_argument(
        "--step",
        type=step,
        help="the step of the checkpoint to use, or 'best' for the best by run.metric; default: the latest",
    )


def add_weights(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--weights",
        choices=["model", "ema"],
        default="model",
        help="use the trained weights (the default), or their moving average",
    )


def add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the result as one JSON object")


def print_json(report: Any) -> None:
    print(to_json(report), end="", flush=True)


def stdout_reserved(reserved: bool = True) -> AbstractContextManager[None]:
    """Send what is printed to standard error, to keep standard output for a report."""
    return redirected(1, 2 if reserved else 1)
