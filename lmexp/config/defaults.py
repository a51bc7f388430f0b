"""Defaults that follow from the rest of a command: from the weights that it starts with, or the run that it repeats."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lmexp.config.keys import ADAPTER_KEYS, AUTO, BUILT_IN, Config, flatten, is_layout, key_of, starts_trained
from lmexp.config.schedules import as_trained
from lmexp.errors import UserError
from lmexp.store import RunFolder, find_checkpoint, is_run
from lmexp.store.files import check_format, escape, read_yaml
from lmexp.store.kept import INPUT_KEYS, original_of, run_id, with_kept
from lmexp.store.migration import migrate
from lmexp.store.secrets import redact
from lmexp.user_code import module_files, targets_in

HUGGING_FACE = "lmexp.models.hugging_face"
# A run or an export may name these without the user's word, since they run none but lmexp's code.
OWN_MODELS: tuple[str, ...] = ("lmexp.models.Decoder", "lmexp.models.MoE")
OWN_MODELS += ("lmexp.modern.ModernEmbedding", "lmexp.modern.ModernAttention")
SETTINGS = "lmexp.yaml"
ON_POLICY = {"weight": 1.0, "direction": "reverse"}  # of distillation


@dataclass
class Given:
    """What the user has set, on the command line or in files of their own."""

    overrides: list[str]
    keys: set[str]
    options: dict[str, Any]  # of each group that they chose one for
    config_dirs: Sequence[str]

    def within(self, key: str) -> set[str]:
        return {each.removeprefix(f"{key}.") for each in self.keys if each.startswith(f"{key}.")}


def with_defaults(config: Config, choices: Config, given: Given, recipe_keys: set[str]) -> Config:
    """`config` is unresolved, but for `init_from` and `run.dir`. `choices` gains the options that this takes."""
    config = copy.deepcopy(config)
    find = partial(_earlier_run, config["run"].get("dir"), given.overrides)
    earlier = find(lambda key: not is_layout(key) and not re.match(r"data\..*path$", key))
    if with_same_inputs := earlier or find(INPUT_KEYS.__contains__):  # a sweep's new jobs start where its others did
        _repeat_inputs(config, with_same_inputs)
    if earlier and earlier.provenance["packages"].get("lmexp") != version("lmexp"):
        _take_frozen_defaults(config, earlier, given)
        return config
    if config["objective"].get("on_policy") is True and "teacher" in config["objective"]:
        config["objective"] |= {key: each for key, each in ON_POLICY.items() if key not in given.within("objective")}
    if config["init_from"]:
        _take_from_source(config, choices, given)
    if starts_trained(config):
        keys = Given([], given.keys | recipe_keys, {}, ()).within("optimizer")
        config["optimizer"] = for_tuning(config["optimizer"], keys, is_chosen="optimizer" in given.options)
        if "optimizer" not in given.options and config["optimizer"]["_target_"] == "lmexp.optim.AdamW":
            choices["optimizer"] = "adamw"
    return config


def _earlier_run(run_dir: object, overrides: Iterable[str], counts: Callable[[str], bool]) -> RunFolder | None:
    """The run in `run_dir`, or a job of the sweep or ladder there, whose command agrees in each key that `counts`."""

    def of_experiment(lines: Iterable[str]) -> set[str]:
        keyed = ((key_of(each), each.partition("=")[2].strip("'")) for each in lines)
        return {f"{key}={value}" for key, value in keyed if counts(key)}

    if not run_dir:
        return None
    folder, ours = Path(str(run_dir)).expanduser(), of_experiment(redact(list(overrides)))
    below = (file.parent for depth in ("*", "*/*") for file in sorted(folder.glob(f"{depth}/provenance.json")))
    for run in map(RunFolder, [folder] if is_run(folder) else below):
        if run.started and of_experiment(run.provenance["overrides"]) == ours:
            return run
    return None


def _repeat_inputs(config: Config, earlier: RunFolder) -> None:
    """The run goes on from the weights that it has kept, though their own run has trained on, moved or gone."""
    named, kept = flatten(config), flatten(with_kept(earlier.config, earlier.path))
    for key in INPUT_KEYS:
        if not (named.get(key) and kept.get(key)) or (original := original_of(kept[key])) == kept[key]:
            continue
        path = Path(str(named[key])).expanduser().absolute()
        is_gone = not path.exists() and Path(original).is_relative_to(path)
        is_same = run_id(path) and run_id(path) == run_id(kept[key]) and (is_run(path) or original.endswith(path.name))
        if is_gone or is_same:
            group, _, name = key.rpartition(".")
            (config[group] if group else config)[name] = escape(kept[key])


def _take_frozen_defaults(config: Config, earlier: RunFolder, given: Given) -> None:
    """Whatever was left to a default keeps the value that the run's own release gave it."""
    frozen, keys = earlier.config, given.keys | {key_of(each) for each in earlier.provenance["overrides"]}
    keys -= {*given.options, *config["eval"].keys() ^ frozen["eval"].keys()}
    if not earlier.config_backup and not frozen["model"]["_target_"].startswith("lmexp."):
        keys.add("model")  # the first release froze sizes that the user's function may not take
    for group in ("model", "data", "objective", "adapter", "quantize", "optimizer", "schedule", "train"):
        config[group] = _filled(config[group], frozen[group], group, keys | {"adapter.base_path"}, skips_layout=True)
    for name in config["eval"].keys() & frozen["eval"].keys():
        config["eval"][name] = _filled(config["eval"][name], frozen["eval"][name], f"eval.{name}", keys)
    config["run"]["metric"] = config["run"]["metric"] or frozen["run"]["metric"]


def _take_from_source(config: Config, choices: Config, given: Given) -> None:
    """The model that `init_from` holds is the default one, and so is its adapter's shape."""
    source = str(config["init_from"])
    if checkpoint := find_checkpoint(Path(source).expanduser()):
        run = RunFolder(checkpoint.run_path)
        _take_model(config, choices, given, run, checkpoint.step)
        has_adapter = bool(run.config["adapter"])
    else:
        exported = export_settings(Path(source).expanduser())
        if exported and {*targets_in(exported["model"])} <= {*OWN_MODELS}:  # other code the user has to name
            _take_settings(config, choices, given, exported["model"], {"model": "export"})
        hub_config = read_json_of(source, "config.json")
        peft = {} if hub_config else read_json_of(source, "adapter_config.json")
        has_adapter = bool(peft)
        if isinstance(base := peft.get("base_model_name_or_path"), str):
            _take_base(config, choices, given, base, peft.get("revision"))
        hub_config = hub_config.get("text_config") or hub_config.get("decoder") or hub_config
        eps = [hub_config[key] for key in ("rms_norm_eps", "layer_norm_epsilon", "norm_eps") if hub_config.get(key)]
        if eps and "norm_eps" in config["model"] and "model.norm_eps" not in given.keys:
            config["model"]["norm_eps"] = float(eps[0])
    if has_adapter and config["adapter"]:
        config["adapter"] |= {
            key: AUTO for key in ADAPTER_KEYS if key in config["adapter"].keys() - given.within("adapter")
        }


def for_tuning(optimizer: Config, given: set[str], is_chosen: bool) -> Config:
    """The optimizer for weights that are trained already. `given` has the keys that the user or a recipe has set."""
    adamw = _option("optimizer/adamw")
    if not is_chosen and given <= adamw.keys() - {"_target_"}:
        optimizer = adamw | {key: optimizer[key] for key in given if key in optimizer}
    tuned = {key: value for key, value in (("lr", AUTO), ("weight_decay", 0.0)) if key in optimizer.keys() - given}
    if isinstance(optimizer.get("adamw"), dict) and given.isdisjoint({"adamw", "adamw.lr"}):
        tuned["adamw"] = optimizer["adamw"] | {"lr": AUTO}
    return optimizer | tuned


def export_settings(folder: Path) -> Config | None:
    """Of an export that transformers has no class for."""
    if not (folder / SETTINGS).is_file():
        return None
    settings = read_yaml(folder / SETTINGS, resolve=False)
    has_model = isinstance(settings.get("model"), dict) and "_target_" in settings["model"]
    if not (has_model and settings.keys() >= {"format_version", "seq_len", "quantize"}):
        raise UserError(f"{folder / SETTINGS} is damaged: export the run again.")
    check_format(settings, folder)
    return migrate(settings)


def _take_settings(
    config: Config, choices: Config, given: Given, theirs: Config, their_choices: Config
) -> set[str] | None:
    """Returns the keys that stay the user's, or None if the user has chosen another model."""
    differs = {group for group, option in given.options.items() if option != their_choices.get(group)}
    is_unnamed_hub_model = config["model"].get("name") == "???" and "name" in theirs
    if "model.name" in given.keys or ("model" in differs and not is_unnamed_hub_model):
        return None
    keys = given.keys | {group.replace("/", ".") for group in differs - {"model"}}
    if "model" not in given.options and config["model"].get("_target_") != theirs["_target_"]:
        config["model"] = {key: value for key, value in config["model"].items() if _is_set(f"model.{key}", keys)}
    # How that run was to train, and what it was trusted with, are no part of its weights.
    theirs |= {key: False for key in ("freeze_embeddings", "trust_remote_code") if key in theirs}
    theirs |= {"balance": AUTO} if theirs.get("balance", "") is None else {}
    config["model"] = _filled(config["model"], theirs, "model", keys)
    choices |= {group: option for group, option in their_choices.items() if re.match("model", group)} | given.options
    return keys


def _take_model(config: Config, choices: Config, given: Given, run: RunFolder, step: int) -> None:
    theirs = as_trained(with_kept(run.config, run.path), run, step)["model"]
    if (keys := _take_settings(config, choices, given, theirs, run.provenance["choices"])) is None:
        return
    if run.config["adapter"]:  # its model may differ from its base's in these
        meant = set(run.config["run"]["model_overrides"]) - {"vocab_size"}
        config["run"]["model_overrides"] = sorted({*config["run"].get("model_overrides", []), *meant})
    for key, target in flatten(config["model"], "model.").items():
        if key.endswith("._target_") and key not in keys and target not in (*OWN_MODELS, HUGGING_FACE):
            files = module_files(str(target).rpartition(".")[0])
            if not any(Path(folder, file).is_file() for folder in given.config_dirs for file in files):
                raise UserError(
                    f"The model of {run.path} is built by {target}, and init_from runs no code that you have not "
                    f"named. Give its folder as --config-dir, or add {key}={target}."
                )


def _take_base(config: Config, choices: Config, given: Given, base: str, revision: str | None) -> None:
    """Of an adapter in peft's format."""
    if given.options.get("model", "hf") != "hf" or "model.name" in given.keys:
        return
    with suppress(UserError):
        if checkpoint := find_checkpoint(base):
            return _take_model(config, choices, given, RunFolder(checkpoint.run_path), checkpoint.step)
    if Path(base).is_absolute() and not Path(base).exists():
        raise UserError(
            f"The base of {config['init_from']} is gone from {base}. Give its new place as model.name=..., or if it is "
            "a run, as base_model_name_or_path in adapter_config.json."
        )
    hub = _option("model/hf")
    if given.within("model") <= hub.keys():
        own = {key: config["model"][key] for key in given.within("model")}
        config["model"], choices["model"] = hub | escape({"name": base, "revision": revision}) | own, "hf"


def _filled(node: Any, stored: Any, key: str, given: set[str], skips_layout: bool = False) -> Any:
    """`stored`, but for the keys that are given."""
    if key in given or (skips_layout and is_layout(key)):
        return node
    if not (isinstance(node, dict) and isinstance(stored, dict)):
        return node if _is_set(key, given) else escape(stored)
    if f"{key}._target_" in given and node.get("_target_") != stored.get("_target_"):
        return node
    names = [name for name in stored | node if name in stored or _is_set(f"{key}.{name}", given)]
    return {name: _filled(node.get(name), stored.get(name), f"{key}.{name}", given, skips_layout) for name in names}


def _is_set(key: str, given: set[str]) -> bool:
    return any(f"{each}.".startswith(f"{key}.") for each in given)


def _option(name: str) -> Config:
    return read_yaml(BUILT_IN / f"{name}.yaml", resolve=False)


def read_json_of(source: str, name: str) -> Config:
    """Without loading torch. Empty where it cannot be had: whoever opens the weights will say why."""
    file = Path(source, name).expanduser()
    with suppress(Exception):
        if not file.parent.exists() and re.fullmatch(r"[\w.-]+/[\w.-]+", source):
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(source, name))
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    return {}
