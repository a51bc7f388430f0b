"""What several commands share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from lmexp.config import Config, apply_overrides, compose
from lmexp.config.composition import quote
from lmexp.config.keys import key_of
from lmexp.contracts import Tokenizer
from lmexp.errors import UserError
from lmexp.launch.place import outside_place
from lmexp.run import Run
from lmexp.run.evaluation import Evaluation
from lmexp.run.start import find_start
from lmexp.store import RunFolder, find_checkpoint, is_run
from lmexp.store.files import to_json

if TYPE_CHECKING:
    from lmexp.models import LanguageModel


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


def print_json(report: Any) -> None:
    print(to_json(report), end="", flush=True)


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """By file descriptor, so that it holds for workers too."""
    sys.stdout.flush()
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, descriptor)
        os.close(original)


def stdout_reserved(reserved: bool = True) -> AbstractContextManager[None]:
    """Send what is printed to standard error, to keep standard output for a report."""
    return redirected(1, 2 if reserved else 1)


def inherited(
    frozen: Config,
    overrides: Sequence[str],
    config_dirs: Sequence[str],
    run_dir: str | None,
    stop_at: int | None = None,
) -> Config:
    """A frozen config with overrides, less what held for one launch only."""
    frozen["train"]["stop_at"] = stop_at
    frozen["run"]["dir"] = run_dir
    frozen["hw"] |= {"nodes": 1, "node_rank": 0, "master_addr": None, "device_ids": None}
    config = apply_overrides(frozen, overrides, config_dirs)
    keys = {key_of(each) for each in overrides}
    if "hw.devices" not in keys and (outside_place() or ("parallel" in keys and not _fits(config))):
        config["hw"]["devices"] = None
    return config


def _fits(config: Config) -> bool:
    """Whether the old number of processes suits the new layout."""
    run = Run(config)
    unit = run.layout.fewest_processes * run.config["sync"]["replicas"]
    return run.processes == unit if run.layout.data_parallel == "never" else run.processes % unit == 0


def model_config(
    model: str, overrides: Sequence[str] = (), step: int | None = None, config_dirs: Sequence[str] = ()
) -> Config:
    """A config that starts from MODEL, which is a run, a Hugging Face folder or a hub name, to use and not train."""
    own = {key_of(each) for each in overrides}
    fresh = {"precision": "fp32", "parallel": "auto", "hw": "auto", "optimizer": "sgd", "sync": "none", "eval": "loss"}
    options = [f"{group}={option}" for group, option in fresh.items() if group not in own]
    checkpoint = RunFolder(model).checkpoint(step) if is_run(model) else find_checkpoint(model)
    if checkpoint is None:
        if step is not None:
            raise UserError(f"--step needs a run, and {model} is not one.")
        return compose(["model=hf", f"model.name={quote(model)}", *options, *overrides], config_dirs)
    config = RunFolder(checkpoint.run_path).config
    config |= {"init_from": str(checkpoint.path), "fork_from": None, "logger": {}}
    config["train"] |= {"micro_batch_size": None, "compile": False, "activation_checkpointing": False}
    return apply_overrides(config, ["tokenizer=auto", *options, *overrides], config_dirs)


def load_model(
    model: str, overrides: Sequence[str] = (), step: int | None = None, config_dirs: Sequence[str] = ()
) -> tuple[LanguageModel, Tokenizer]:
    """MODEL in this process, ready to generate."""
    run = Evaluation(model_config(model, ["eval=none", *overrides], step, config_dirs))
    run.hardware.require(1, compile=False)
    run.hardware.activate()
    from lmexp.models import materialise

    weight = find_start(run, None).initial_weight
    return materialise(run.model, weight, run.hardware.device, run.workload.precision.compute).eval(), run.tokenizer
