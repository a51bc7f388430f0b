"""Hydra's composition, with lmexp's rules for overrides and its own words for what goes wrong."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from lmexp.config.components import build
from lmexp.config.defaults import Given, with_defaults
from lmexp.config.hydra_compat import (
    ConfigFile,
    HydraException,
    Loader,
    MissingConfigException,
    Override,
    RunMode,
    isolated,
)
from lmexp.config.keys import ALTERNATIVES, BUILT_IN, INNER_GROUPS, Config, flatten, is_group, key_of, suggestion
from lmexp.config.kinship import shared_keys
from lmexp.config.overrides import parse, with_quotes
from lmexp.config.recipes import fit_to_option
from lmexp.config.schema import check_group
from lmexp.console import warn
from lmexp.errors import UserError
from lmexp.store.files import escape
from lmexp.store.migration import migrate
from lmexp.store.secrets import redact
from lmexp.user_code import use_code

# Their classes may share no keys, so another `_target_` keeps only those of a base that it shares with the last one.
OWN_KEYS = ("objective", "objective.reward", "data.val_transform", *(each.replace("/", ".") for each in INNER_GROUPS))
SECTIONS = ("run", "train", "model", "data", "hw", "sync", "eval")


class Composer(Loader):
    """Composes from the built-in groups, and from a user's `--config-dir`."""

    def __init__(self, config_dirs: Sequence[str] = (), config_name: str = "config", quiet: bool = False) -> None:
        self.quiet = quiet
        self.notes: list[str] = []  # Hydra composes a sweep's jobs again, so only `with_hydra` prints them
        self.config_dirs = [str(Path(folder).absolute()) for folder in config_dirs]
        for folder in self.config_dirs:
            _check_config_dir(Path(folder))
        super().__init__(self.config_dirs, config_name)

    def with_hydra(self, overrides: Sequence[str], sweep: bool = False) -> DictConfig:
        """Unresolved, and with Hydra's own node."""
        printed, mode = len(self.notes), RunMode.MULTIRUN if sweep else RunMode.RUN
        with explained():
            composed = self.load_configuration(self.config_name, with_quotes(overrides), mode)
        for note in [] if self.quiet else self.notes[printed:]:
            warn(redact(note))
        return composed

    def adjust(self, composed: DictConfig, overrides: list[Override], files: list[ConfigFile]) -> None:
        lines = {each.get_key_element(): str(each.input_line) for each in overrides if not each.is_delete()}
        written_for = {}
        if recipe := lines.get("experiment"):
            written_for = self.options_chosen_by([recipe, *(lines[key] for key in lines if key == "hydra.searchpath")])
            self._swap_options(composed, overrides, written_for)
        self._take_defaults(composed, overrides, files, written_for)

    def _swap_options(self, composed: DictConfig, overrides: list[Override], written_for: Config) -> None:
        """Swap a recipe's options for those that the overrides choose."""
        lines = {each.get_key_element(): str(each.input_line) for each in overrides if not each.is_delete()}
        recipe = lines.pop("experiment")
        # Without the recipe there may be no place for a group of the user's own.
        others = [lines[key] for key in lines if is_group(key) or key not in composed.hydra.runtime.choices]
        options = {each.get_key_element(): each.value() for each in overrides if isinstance(each.value(), str | list)}
        swapped = [key for key in lines if is_group(key) and key in options and options[key] != written_for.get(key)]
        if swapped:
            plain = self.load_as_written(self.config_name, others, RunMode.RUN)
        folders = [*self.config_dirs, *composed.run.import_paths]
        for group in swapped:
            changes = fit_to_option(composed, plain, group, written_for.get(group), folders)
            if changes and (note := f"{recipe} was not written for {lines[group]}: {changes}.") not in self.notes:
                self.notes.append(note)

    def _take_defaults(
        self, composed: DictConfig, overrides: list[Override], files: list[ConfigFile], written_for: Config
    ) -> None:
        job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        config, choices = cast(Config, OmegaConf.to_container(job)), choices_of(composed.hydra)
        if not all(isinstance(config.get(name), dict) for name in ("optimizer", *SECTIONS)):
            return  # resolving the config will say what is wrong with it
        try:
            config["init_from"], config["run"]["dir"] = composed.init_from, composed.run.dir
        except OmegaConfBaseException:
            return
        values, own_keys, recipe_keys = flatten(config), set[str](), set[str]()
        for file in files:
            kept = {key for key, value in flatten(file.content).items() if values.get(key) == value}  # by a swap
            (recipe_keys if file.is_built_in else own_keys).update(kept)
        typed = {each.key_or_group for each in overrides}
        # A shipped recipe's model is only a default, and a top-level file of the user's may choose options too.
        chosen = typed | (set() if any(file.is_built_in for file in files) else {*written_for})
        chosen |= {"optimizer"} if "optimizer" in written_for or choices.get("optimizer") != "muon" else set()
        chosen |= {"model"} if "model" not in written_for and choices.get("model") != "tiny" else set()
        options = {group: option for group, option in choices.items() if group in chosen}
        lines = [str(each.input_line) for each in overrides]
        given = Given(lines, own_keys | {key for key in typed if not is_group(key)}, options, self.config_dirs)
        for name, node in with_defaults(config, choices, given, recipe_keys).items():
            if node != config[name]:
                OmegaConf.update(composed, name, node, merge=False, force_add=True)
        OmegaConf.update(composed, "hydra.runtime.choices", choices, force_add=True)

    def resolve(self, composed: DictConfig) -> Config:
        with isolated(composed):
            job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            return finish_composed(job, overrides_of(composed.hydra), self.config_dirs)


def compose(overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Config:
    composer = Composer(config_dirs)
    return composer.resolve(composer.with_hydra(overrides))


def apply_overrides(config: Config, overrides: Sequence[str], config_dirs: Sequence[str] = ()) -> Config:
    """Change a frozen config. A group's option replaces that whole node; nothing else meets today's defaults."""
    config = copy.deepcopy(config)
    known_dirs = [folder for folder in config["run"]["import_paths"] if Path(folder).is_dir()]
    composer = Composer([*config_dirs, *known_dirs])
    parsed = parse(overrides)
    if swept := [each.input_line for each in parsed if each.is_sweep_override()]:
        raise UserError(
            f"{swept[0]} lists several values, and a command that starts from a run takes one. Repeat the command for "
            "each, or quote a value that holds a comma."
        )
    options = [each for each in parsed if is_group(each.key_or_group)]
    if any(each.key_or_group == "experiment" for each in options):
        raise UserError("A frozen config takes no experiment=...: override its keys, or start a new run.")
    if any(each.key_or_group in ("model", "init_from") for each in parsed):
        config["run"]["model_overrides"] = []
    with explained():
        changed = OmegaConf.create(escape(config))
        if options:
            chosen = composer.with_hydra([str(each.input_line) for each in options])
            for each in options:
                node = OmegaConf.select(chosen, key := each.key_or_group.replace("/", "."))
                node = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
                OmegaConf.update(changed, key, node, merge=False, force_add=True)
        before = cast(Config, OmegaConf.to_container(changed))
        for each in parsed:
            if each not in options:
                value = None if each.is_delete() else each.value()
                OmegaConf.update(changed, each.key_or_group, value, merge=not isinstance(value, list), force_add=True)
    with isolated():
        config = finish(changed, overrides, composer.config_dirs)
    typed = [each.key_or_group for each in parsed if each not in options]
    for key in OWN_KEYS:
        old, new = _node_at(before, key), _node_at(config, key)
        if f"{key}._target_" in typed and old and new and old.get("_target_") != new["_target_"]:
            _make_importable(config, old)
            for name in old.keys() - shared_keys(old, new):
                if not any(f"{each}.".startswith(f"{key}.{name}.") for each in typed):
                    new.pop(name, None)
    return config


def _node_at(config: Any, key: str) -> Config:
    for name in key.split("."):
        config = config.get(name) if isinstance(config.get(name), dict) else {}
    return config


def _make_importable(config: Config, replaced: Config) -> None:
    """The user's code loads torch, which must wait for the hardware's environment."""
    build(check_group("hw", config["hw"]), "hw").resolve()
    use_code(config | {"replaced": replaced})


def finish(job: DictConfig, overrides: Sequence[str], config_dirs: Sequence[str]) -> Config:
    """Plain values, in which an override of one alternative key has replaced the recipe's choice."""
    with explained():
        config = cast(Config, OmegaConf.to_container(job, resolve=True, throw_on_missing=True))
    config.pop("let", None)  # a recipe's intermediate values
    if "experiment" in config:
        raise UserError("An experiment's file must begin with the line `# @package _global_`.")
    for name in SECTIONS:
        if not isinstance(config.get(name, {}), dict):
            raise UserError(f"`{name}` must hold keys, and is {config[name]!r}: give it some, or remove the line.")
    overridden = {key_of(each) for each in overrides if not each.endswith("=null")}
    for keys in ALTERNATIVES:
        for node, _, name in (key.partition(".") for key in keys if key not in overridden):
            if overridden.intersection(keys) and isinstance(config.get(node), dict) and name in config[node]:
                config[node][name] = None
    dotted = [key_of(each).replace("/", ".") for each in overrides]
    if named := sorted(key.removeprefix("model.") for key in dotted if key.startswith("model.")):
        config["run"]["model_overrides"] = list(dict.fromkeys([*config["run"].get("model_overrides", []), *named]))
    if config_dirs:
        config["run"]["import_paths"] = list(dict.fromkeys([*config_dirs, *config["run"]["import_paths"]]))
    return config


def finish_composed(job: DictConfig, overrides: Sequence[str], config_dirs: Sequence[str]) -> Config:
    """A user's own top-level file may be older than some keys."""
    return migrate(finish(job, overrides, config_dirs))


def choices_of(composed_hydra: Any) -> dict[str, Any]:
    """The option that each group took."""
    choices = cast(Config, OmegaConf.to_container(composed_hydra.runtime.choices))
    parts = {group: choices[group] for group in INNER_GROUPS if choices.get(group)}
    return {group: option for group, option in choices.items() if (BUILT_IN / group).parent == BUILT_IN} | parts


def overrides_of(composed_hydra: Any) -> list[str]:
    """As typed: reading them one by one would resolve `${...}`."""
    return cast(list[str], OmegaConf.to_container(composed_hydra.overrides.task))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MissingMandatoryValue, InterpolationToMissingValueError) as error:
        key = (re.findall(r"interpolation: Missing mandatory value: (\S+)", str(error)) or [error.full_key])[0]
        raise UserError(f"{key} is required: set {key}=...") from None
    except RecursionError:
        raise UserError("Cannot compose the config: it is nested too deeply, or refers to itself.") from None
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        options = error.options or sorted(file.stem for file in (BUILT_IN / group).glob("*.yaml"))
        raise UserError(f"{group or 'The config'} has no option {option!r}.{suggestion(option, options)}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        if ambiguous := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", str(error)):
            key = key_of(ambiguous[1])
            raise UserError(
                f"{ambiguous[1]} names several values: add -m to sweep over them, write {key}=[a,b] for a list, "
                f"or quote it as \"{key}='a,b'\"."
            ) from None
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UserError(f"Cannot compose the config: {str(error).strip()}{cause}") from None


def _check_config_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give an existing one as --config-dir.")
    for file in (*folder.glob("*/*.yaml"), *folder.glob("*/*/*.yaml")):
        if (BUILT_IN / file.relative_to(folder)).exists() and folder.resolve() != BUILT_IN.resolve():
            raise UserError(f"{file} has a built-in option's name, so Hydra would ignore it: rename the file.")
