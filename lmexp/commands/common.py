"""Arguments and output, as the commands share them."""

import argparse
from contextlib import AbstractContextManager
from typing import Any

from lmexp.console import redirected
from lmexp.store.files import to_json


class Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags may stand anywhere among the overrides."""
        return self.parse_intermixed_args(args, namespace)


def parser(name: str, doc: str | None) -> Parser:
    return Parser(prog=f"lmexp {name}", description=doc)


def add_overrides(command: argparse.ArgumentParser) -> None:
    command.add_argument("overrides", nargs="*", help="key=value or group=option")
    command.add_argument(
        "--config-dir", "-cd", dest="config_dirs", action="append", default=[], help="your own YAML and Python"
    )


def add_step(command: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        return text if text == "best" else int(text)

    command.add_argument(
        "--step", type=step, help="of the run's checkpoint, or best, by run.metric; default: the latest"
    )


def add_weights(command: argparse.ArgumentParser) -> None:
    command.add_argument("--weights", choices=["model", "ema"], default="model", help="ema is a run's moving average")


def add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def print_json(report: Any) -> None:
    print(to_json(report), end="", flush=True)


def stdout_reserved(reserved: bool = True) -> AbstractContextManager[None]:
    """Send what is printed to standard error, to keep standard output for a report."""
    return redirected(1, 2 if reserved else 1)
