"""Open a command's MODEL, which is a run, a Hugging Face folder or a hub name, to use and not to train."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lmexp.config import Config, apply_overrides, compose
from lmexp.config.components import build, build_part, locate, takes, with_resolved
from lmexp.config.defaults import HUGGING_FACE, OWN_MODELS, export_settings
from lmexp.config.keys import FrozenConfig, key_of
from lmexp.config.overrides import quote
from lmexp.config.setup import Setup, meta_model, resolve_setup
from lmexp.console import warn_once
from lmexp.contracts import Tokenizer
from lmexp.errors import UserError
from lmexp.guest import keep_torch_settings
from lmexp.objectives import Objective
from lmexp.store import RunFolder, find_checkpoint, find_run
from lmexp.store.folder import Step
from lmexp.user_code import locate_sources, module_files, targets_in
from lmexp.weights.companions import with_stop_tokens
from lmexp.weights.own_code import MODEL_GROUPS, runnable_config

if TYPE_CHECKING:  # torch must not load before the hardware has set its environment
    from lmexp.models import LanguageModel
    from lmexp.weights.blueprint import Blueprint

# In place of whatever the model was trained with, unless an override names the group.
OPTIONS = {
    "precision": "fp32",
    "parallel": "auto",
    "hw": "auto",
    "objective": "cross_entropy",
    "optimizer": "sgd",
    "schedule": "constant",
    "sync": "none",
    "eval": "loss",
}
UNUSED_IN_SCORING: Config = {
    "micro_batch_size": None,
    "compile": False,
    "activation_checkpointing": False,
    "batch_ramp": [],
    "param_groups": [],
    "schedules": [],
    "freeze": [],
    "ema_decay": None,
}
UNTRAINED = "<untrained>"  # the teacher of `lmexp verify`: the student's shape, from another seed
# Of an export that only the user's own code, or a quantization, can turn back into a model.
CODE = "code"
BUILT_IN = (
    *(*OWN_MODELS, "lmexp.objectives.CrossEntropy"),
    *(f"lmexp.quantize.{name}" for name in ("BitNet", "Fp8", "Int8Mixed", "Int8Weights")),
)


def model_config(
    model: str,
    overrides: Sequence[str] = (),
    step: Step = None,
    config_dirs: Sequence[str] = (),
    keeps: Sequence[str] = (),
) -> Config:
    """A config that starts from MODEL. It `keeps` a run's own choice for these groups."""
    overridden = {*keeps, *map(key_of, overrides)}
    options = [f"{group}={option}" for group, option in OPTIONS.items() if group not in overridden]
    checkpoint = find_checkpoint(model, step)
    if checkpoint is None:
        if step is not None:
            raise UserError(f"--step needs a run, and {model} is not one.")
        if "init_weights=ema" in overrides:
            raise UserError(f"Only a run has an average of its weights, and {model} is not one.")
        if own := _own_model_of(Path(model).expanduser(), config_dirs):
            config = compose(options, config_dirs)
            config |= {group: own[group] for group in groups_to_run(own) if group in own} | {"init_from": model}
            return apply_overrides(config, [f"data.seq_len={own['seq_len']}", *overrides], config_dirs)
        if base := _base_of_adapter(model):
            run = "model.name" not in overridden and find_checkpoint(base)  # whose model `init_from` brings
            hub = ["model=hf"] * (not run or "name" in RunFolder(run.run_path).config["model"])
            return compose([*hub, f"init_from={quote(model)}", *options, *overrides], config_dirs)
        if Path(model).is_dir() and not Path(model, "config.json").exists():
            raise UserError(f"{model} is neither a run nor a Hugging Face model: it has no config.json.")
        return compose(["model=hf", f"model.name={quote(model)}", *options, *overrides], config_dirs)
    unused = ("optimizer", "schedule", "sync", "logger", "monitor")
    config = runnable_config(RunFolder(checkpoint.run_path), config_dirs, checkpoint.step, unused)
    config |= {"init_from": str(checkpoint.path), "init_weights": "model", "fork_from": None}
    config |= {"logger": {}, "monitor": {}}
    config["train"] |= UNUSED_IN_SCORING
    options = [each for each in options if key_of(each) not in groups_to_run(config)]
    return apply_overrides(config, ["tokenizer=auto", *options, *overrides], config_dirs)


def groups_to_run(config: Config) -> tuple[str, ...]:
    """A model that is not causal needs its objective, to validate and to generate."""
    return MODEL_GROUPS if config["model"].get("causal", True) else (*MODEL_GROUPS, "objective")


def _own_model_of(folder: Path, config_dirs: Sequence[str]) -> Config | None:
    """An export is data, so it may name only code in a folder that the user has given."""
    if not (settings := export_settings(folder)):
        return None
    targets = list(targets_in(settings))
    if settings["model"].get("_target_") == HUGGING_FACE and settings["model"].get("trust_remote_code") is False:
        targets.remove(HUGGING_FACE)
    for target in set(targets).difference(BUILT_IN):
        files = module_files(target.rpartition(".")[0])
        if not any(Path(each, name).is_file() for each in config_dirs for name in files):
            raise UserError(
                f"{folder} is built by {target}, which is code. Give its folder as --config-dir or, if you trust "
                f"the export's copy, add --config-dir {shlex.quote(str(folder / CODE))}"
            )
    kept = {str(file.relative_to(folder / CODE)): file for file in (folder / CODE).rglob("*.py")}
    given = locate_sources(kept, [Path(each) for each in config_dirs])
    if edited := [name for name, file in given.items() if file.read_bytes() != kept[name].read_bytes()]:
        warn_once(
            f"Your code has changed since it built {folder}: {', '.join(edited)}. Its weights now run through the code "
            f"that you gave. To use the export's copy, give --config-dir {shlex.quote(str(folder / CODE))} instead."
        )
    return settings


def _base_of_adapter(model: str) -> str | None:
    """If MODEL is a folder in peft's format."""
    file = Path(model, "adapter_config.json")
    if not file.is_file() or Path(model, "config.json").exists():
        return None
    from lmexp.models.hub.repository import read_json

    if not isinstance(base := read_json(file).get("base_model_name_or_path"), str):
        raise UserError(f"{file} has no base_model_name_or_path: add the name of the model that it adapts.")
    return base


def with_weights(overrides: Sequence[str], weights: str) -> list[str]:
    """`--weights` as an override."""
    return [*overrides, *[f"init_weights={weights}"] * (weights != "model")]


def load_model(
    model: str, overrides: Sequence[str] = (), step: Step = None, config_dirs: Sequence[str] = ()
) -> tuple[LanguageModel, Tokenizer]:
    """MODEL in this process, ready to generate."""
    setup = resolve_setup(model_config(model, ["eval=none", *overrides], step, config_dirs))
    blueprint, hardware = open_model(setup), setup.hardware
    hardware.require(1, compile=False)
    keep_torch_settings()
    hardware.activate()
    from lmexp.models import materialise
    from lmexp.parallel.spec import PRECISIONS

    _lend_sampler(blueprint, setup.config["objective"])
    dtype = PRECISIONS[setup.config["precision"]].compute
    return materialise(blueprint.model, blueprint.initial_weights(), hardware.device, dtype).eval(), blueprint.tokenizer


def _lend_sampler(blueprint: Blueprint, objective: Config) -> None:
    """Only a model that is not causal needs its objective to generate, which may be dear to build."""
    if not blueprint.model.causal and getattr(locate(objective["_target_"]), "sample", None) is not Objective.sample:
        config = getattr(blueprint.plain, "config", None)
        blueprint.model.sampler = build(objective, "objective", tokenizer=blueprint.tokenizer, config=config).sample


def open_model(setup: Setup) -> Blueprint:
    """Without reading any data."""
    tokenizer, seq_len = build_part(setup.config, "tokenizer"), stated_length(setup.config)
    config = FrozenConfig(resolve_model(setup.config, seq_len, tokenizer.vocab_size))
    return blueprint_of(config, seq_len, with_stop_tokens(tokenizer, config))


def blueprint_of(config: Config, seq_len: int, tokenizer: Tokenizer) -> Blueprint:
    from lmexp.weights.adapter import AdapterBlueprint
    from lmexp.weights.blueprint import Blueprint

    return (AdapterBlueprint if config["adapter"] else Blueprint)(config, seq_len, tokenizer)


def resolve_model(config: Config, seq_len: int, vocab_size: int) -> Config:
    """With what building the model finds out, such as a hub revision."""
    from lmexp.adapters.peft_format import trained_vocabulary

    config = _with_vocabulary(config, vocab_size)
    rows = trained_vocabulary(config["init_from"]) if config["init_from"] else 0
    if rows > (config["model"].get("vocab_size") or rows):  # an adapter's embeddings have outgrown its base's
        config = config | {"model": config["model"] | {"vocab_size": rows}}
    config = with_resolved(config, model=(model := meta_model(config, seq_len)))
    if not config["adapter"]:
        return config
    from lmexp.weights.adapter import resolve_adapter

    return config | {"adapter": resolve_adapter(config, model)}


def stated_length(config: Config) -> int:
    """Of a row, where the data is not read."""
    seq_len = config["data"].get("seq_len")
    if seq_len == "auto" and (parent := find_run(config["init_from"])):
        seq_len = parent.provenance.get("seq_len")
    if isinstance(seq_len, int):
        return seq_len
    is_mix = config["data"]["_target_"] == "lmexp.data.Mix"
    return build_part(config, "data").asked_length() if is_mix else 1024  # the data would decide


def context_of(config: Config, vocab_size: int) -> int | None:
    """The longest row that the model and its teacher were made for. None if neither has a limit."""

    configs = [config]
    if isinstance(teacher := config["objective"].get("teacher"), str) and teacher != UNTRAINED:
        with suppress(UserError):  # opening the teacher says what is wrong with it
            configs.append(model_config(teacher, ["eval=none", "adapter=none"], None, config["run"]["import_paths"]))
    models = [meta_model(_with_vocabulary(each, vocab_size), seq_len=1) for each in configs]
    # A model that takes its length from the data has no limit of its own.
    return min({model.context_length or model.trained_length or 1 for model in models} - {1}, default=None)


def _with_vocabulary(config: Config, vocab_size: int) -> Config:
    if config["model"].get("vocab_size") is None and takes(config["model"], "vocab_size"):
        return config | {"model": config["model"] | {"vocab_size": vocab_size}}
    return config
