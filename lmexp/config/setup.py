"""Resolving a config, first half: check it, and decide every `auto` and null that needs no data."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lmexp.config.components import build, build_part, locate
from lmexp.config.defaults import read_json_of
from lmexp.config.keys import Config, flatten
from lmexp.config.schema import INJECTED, check_group, check_plain_keys
from lmexp.contracts import NeedsPrecision
from lmexp.data import tokenizer_node
from lmexp.errors import UserError
from lmexp.hardware import Hardware
from lmexp.store import RunFolder, is_run

if TYPE_CHECKING:  # torch must not load before the hardware has set its environment
    from lmexp.models import LanguageModel
    from lmexp.parallel.layout import Layout


class Setup(NamedTuple):
    """All that a launcher needs to know before the data is opened."""

    config: Config
    hardware: Hardware
    layout: Layout
    processes: int


def resolve_setup(config: Config, processes: int | None = None) -> Setup:
    """`processes` is the world size, where an external launcher has chosen it."""
    config = check_plain_keys(config)
    if config["init_from"] and is_run(config["init_from"]):  # which may train on, so name the checkpoint
        config["init_from"] = str(RunFolder(config["init_from"]).checkpoint().path)
    if config["init_from"] and is_run(source := Path(config["init_from"]).parent.parent):
        config = _wrapped_like(RunFolder(source).config, config)
    _refuse_adapter_as_model(config["model"])
    if isinstance(teacher := flatten(config).get("objective.teacher"), str) and is_run(teacher):
        config["objective"]["teacher"] = str(RunFolder(teacher).checkpoint().path)
    hardware = build(check_group("hw", config["hw"]), "hw").resolve()
    if config["tokenizer"].get("_target_") == "auto":
        if keys := sorted(config["tokenizer"].keys() - {"_target_"}):
            raise UserError(
                f"tokenizer=auto has no {keys[0]}: add tokenizer=bpe for a size, or tokenizer=hf for a name."
            )
        config["tokenizer"] = tokenizer_node(_choose_tokenizer(config))
    config |= {group: check_group(group, config[group]) for group in INJECTED}
    config["precision"] = _choose_precision(config, hardware)
    layout = build(config["parallel"], "parallel")
    # Null is as many replicas as there is room for. Without a method to keep them together, there is only one.
    replicas = config["sync"].get("replicas") if config["sync"].keys() - {"replicas"} else 1
    processes = processes or _count_processes(layout, hardware, replicas)
    config["sync"]["replicas"] = replicas or max(1, processes // layout.model_ranks)
    return Setup(config, hardware, layout, processes)


def inherit_choices(config: Config) -> Config:
    """What `auto` chose when the run began still holds, on whatever hardware it goes on."""
    if not config["run"]["dir"] or not (folder := RunFolder(str(config["run"]["dir"]))).started:
        return config
    frozen = folder.config
    config = _wrapped_like(frozen, config)
    precision = frozen["precision"] if config["precision"] == "auto" else config["precision"]
    replicas = config["sync"].get("replicas") or frozen["sync"]["replicas"]
    keeps_methods = config["sync"].keys() == frozen["sync"].keys()
    return config | {"precision": precision, "sync": config["sync"] | ({"replicas": replicas} if keeps_methods else {})}


def meta_model(config: Config, seq_len: int) -> LanguageModel:
    from lmexp.models import meta_parameters

    with meta_parameters():
        return build_part(config, "model", seq_len=seq_len)


def _refuse_adapter_as_model(model: Config) -> None:
    name = model.get("name") if model.get("config", "") is None else None  # of a hub model that is not frozen yet
    if isinstance(name, str) and not read_json_of(name, "config.json") and read_json_of(name, "adapter_config.json"):
        raise UserError(
            f"{name} is an adapter in peft's format, and not a whole model. To train from it, give it as init_from "
            "in place of model.name. `lmexp eval` and `lmexp generate` take its folder."
        )


def _wrapped_like(stored: Config, config: Config) -> Config:
    """A wrapped model's weights have transformers' names."""
    if stored["model"].get("wrapped") and config["model"].get("wrapped", False) is None:
        return config | {"model": config["model"] | {"wrapped": True}}
    return config


def _choose_tokenizer(config: Config) -> str:
    """The name or folder of `init_from`'s tokenizer, or else of the model's. A new model takes its teacher's."""
    is_new = not (config["model"].get("pretrained") or config["fork_from"])
    if source := config["init_from"] or (is_new and flatten(config).get("objective.teacher")):
        path = Path(source)
        if is_run(path.parent.parent):
            return str(RunFolder(path.parent.parent).tokenizer_path)
        if not path.exists() or any(path.glob("tokenizer*")):  # DeepSpeed's layers come without one
            return source
    return (config["model"].get("default_tokenizer") or {"name": "bytes"})["name"]


def _choose_precision(config: Config, hardware: Hardware) -> str:
    asked, name = config["precision"], config["optimizer"]["_target_"]
    needed = optimizer.precision if isinstance(optimizer := locate(name), NeedsPrecision) else None
    if asked == "auto":
        return needed or ("bf16_mixed" if hardware.prefers_bf16() else "fp32")
    if needed not in (None, asked):
        raise UserError(f"{name} needs precision={needed}, not precision={asked}.")
    return asked


def _count_processes(layout: Layout, hardware: Hardware, replicas: int | None) -> int:
    """`hw.devices` on each node; or else every accelerator; or else the fewest that the layout needs."""
    if layout.data_parallel == "never":
        fewest, accelerators = layout.fewest_processes * (replicas or 1), None
    else:
        fewest = layout.fewest_processes * replicas if replicas else 2 * layout.model_ranks
        accelerators = hardware.device_count()
    return (hardware.devices or accelerators or math.ceil(fewest / hardware.nodes)) * hardware.nodes
