"""A node with a `_target_` is a call. Its signature is the schema: there is no second list of keys."""

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from math import inf
from typing import Any, NoReturn, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lmexp.config.keys import BUILT_IN, Config, is_group, suggestion
from lmexp.contracts import Offers, resolved_config_of
from lmexp.errors import UserError
from lmexp.store.secrets import is_hidden
from lmexp.user_code import hidden_file

MARKS = ("_target_", "_partial_")
# The keys of a component's node that the run reads, and the component never sees.
RESERVED = {"model": ("default_tokenizer",), "eval": ("every",), "monitor": ("every",)}
HIDDEN = "{} has the name of a module of Python or of an installed package, which Python takes instead: rename it."
TYPE_SETTINGS = ConfigDict(
    arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False, extra="forbid"
)


def is_component(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def short_name(node: Config) -> str:
    return node["_target_"].rpartition(".")[2]


def locate(target: Any, key: str = "") -> Callable[..., Any]:
    module, _, name = str(target).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        advice = "Check the name, and give the folder of your own code as --config-dir."
        failed = error.name if isinstance(error, ImportError) else None  # which one of the user's files may import
        if file := hidden_file(module) or hidden_file(failed or ""):
            advice = HIDDEN.format(file)
        if module == "__main__":
            advice = "Only the notebook or script that defines it can use it, through lmexp's Python functions."
        raise UserError(f"Cannot import {key}._target_={target}: {error}. {advice}") from None
    if (file := hidden_file(module)) and re.search(rf"^(def|class) {name}\b", file.read_text(errors="replace"), re.M):
        raise UserError(f"{key}._target_={target} would not be your own {name}. {HIDDEN.format(file)}")
    return found


def check_node(key: str, node: Any, injected: Collection[str] = (), reserved: Collection[str] = ()) -> Config:
    """The node with its values checked and converted, and its target's defaults written out."""
    if not is_component(node):
        group, _, name = key.partition(".")
        fix = f"choose it with {group}={name}" if name else f"choose an option with {group}=NAME"
        raise UserError(f"{key} is not a selected component (it has no _target_): check the spelling, or {fix}.")
    target = locate(node["_target_"], key)
    parameters, takes_any = _parameters(target)
    own = {name: parameter for name, parameter in parameters.items() if name not in injected}
    checked = {}
    for name, value in node.items():
        if offers := _offers(target, name):
            checked[name] = _check_factory(f"{key}.{name}", value, *offers)
        elif name in MARKS or name in reserved or (takes_any and name not in own):
            checked[name] = value
        elif name in own:
            checked[name] = _plain(_check_value(f"{key}.{name}", value, own[name].annotation))
        else:
            raise not_a_setting(key, node, name, [*own, *reserved])
    for name, parameter in own.items():
        if name in checked:
            continue
        if parameter.default is parameter.empty and not node.get("_partial_"):
            raise UserError(f"{key}.{name} is required: set {key}.{name}=...")
        # A config holds only finite numbers, so an infinite default stays in the signature.
        if isinstance(parameter.default, bool | int | float | str | tuple) and parameter.default not in (inf, -inf):
            checked[name] = _plain(parameter.default)
    return checked


def not_a_setting(key: str, node: Config, name: str, known: list[str]) -> UserError:
    options = {file.stem: file.read_text() for file in sorted((BUILT_IN / key).glob("*.yaml"))}
    owners = [
        f"{key}={option}" for option, text in options.items() if re.search(rf"^{re.escape(name)}: \?\?\?", text, re.M)
    ]
    advice = f" It belongs to {', '.join(owners)}." if owners else suggestion(name, known, f"{key}.")
    return UserError(f"{key}.{name} is not a setting of {node['_target_']}.{advice}")


def build(node: Config, key: str = "", **offered: Any) -> Any:
    """Call the node's target, with each offered value that its signature names."""
    target = locate(node["_target_"], key)
    parameters, _ = _parameters(target)
    arguments = {name: value for name, value in offered.items() if _asks_for(target, name)}
    for name, value in node.items():
        if is_hidden(name, value):
            _ask_again(f"{key}.{name}", value)
        if is_component(value) and _offers(target, name):
            arguments[name] = build(value | {"_partial_": True}, f"{key}.{name}")
        elif isinstance(value, dict) and (offers := _offers(target, name)) and offers[0].keys_of_each is not None:
            arguments[name] = {
                own: build(each | {"_partial_": True}, f"{key}.{name}.{own}") for own, each in value.items()
            }
        elif name not in MARKS:
            annotation = parameters[name].annotation if name in parameters else Any
            arguments[name] = _build_inside(f"{key}.{name}", _check_value(f"{key}.{name}", value, annotation))
    if node.get("_partial_"):
        return partial(target, **arguments)
    try:
        return target(**arguments)
    except ValueError as error:
        raise UserError(f"{key or node['_target_']}: {error}") from None


def build_part(config: Config, key: str, /, **offered: Any) -> Any:
    """The component at `key`, such as "data" or "eval.loss"."""
    group, _, name = key.partition(".")
    node = copy.deepcopy(config[group][name] if name else config[group])
    return build({each: node[each] for each in node if each not in RESERVED.get(group, ())}, key, **offered)


def with_resolved(config: Config, **components: object) -> Config:
    """A function or a subclass need not take every key that the class under it resolves."""
    for group, component in components.items():
        found = {key: value for key, value in resolved_config_of(component).items() if accepts(config[group], key)}
        config = config | {group: _merged(config[group], found)}
    return config


def _merged(node: Any, found: Any) -> Any:
    """Key by key, since a component may resolve a few keys of one inside it, as a mix does."""
    if not (isinstance(node, dict) and isinstance(found, Mapping)):
        return found
    return node | {key: _merged(node.get(key), value) for key, value in found.items()}


def takes(node: Config, name: str) -> bool:
    return _asks_for(locate(node["_target_"]), name)


def _asks_for(target: Callable[..., Any], name: str) -> bool:
    """A subclass whose constructor names nothing, and passes everything on, asks for what its base does."""
    for each in target.__mro__[:-1] if isinstance(target, type) else [target]:
        parameters, takes_any = _parameters(each)
        if parameters or not takes_any:
            return name in parameters
    return False


def accepts(node: Config, name: str) -> bool:
    """By name, or through `**`."""
    return takes(node, name) or _parameters(locate(node["_target_"]))[1]


def defaults_of(node: Config) -> Config:
    parameters, _ = _parameters(locate(node["_target_"]))
    return {name: _plain(each.default) for name, each in parameters.items() if each.default is not each.empty}


def check_type(key: str, value: Any, annotation: Any) -> Any:
    """The value as that type, so 1e9 as an int."""
    try:
        # In a tuple, because pydantic takes no settings for a type that might carry its own.
        (checked,) = TypeAdapter(tuple[annotation], config=TYPE_SETTINGS).validate_python([value])
    except ValidationError as error:
        problems = error.errors()
        where = _place_of(key, value, problems[0]["loc"])
        if problems[0]["type"] == "missing" and isinstance(problems[0]["loc"][-1], str):
            raise UserError(f"{where} needs a value for {problems[0]['loc'][-1]}.") from None
        if problems[0]["type"] == "extra_forbidden":
            raise UserError(f"{where} is not a setting: check its spelling.") from None
        reasons = " or ".join(dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in problems))
        verdict = f"Expected {reasons}" if problems[0]["msg"].startswith("Input should be ") else reasons
        raise UserError(f"{where}={problems[0]['input']!r} is not valid. {verdict}.") from None
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise UserError(f"{key}={value} is not valid: it is not a switch.")
    return checked


def _place_of(key: str, value: Any, steps: tuple[int | str, ...]) -> str:
    """The key of the entry that pydantic's `steps` lead to. Some of them only name a type."""
    for step in steps[1:]:
        if isinstance(value, dict) and step in value:
            key, value = f"{key}.{step}", value[step]
        elif isinstance(value, list) and isinstance(step, int) and step < len(value) and isinstance(value[step], dict):
            key, value = f"{key}[{step}]", value[step]
    return key


def _ask_again(key: str, value: Any) -> NoReturn:
    while isinstance(value, dict):
        name, value = next((name, item) for name, item in value.items() if is_hidden(str(name), item))
        key = f"{key}.{name}"
    raise UserError(
        f"{key} held a secret, which a run does not store. Give it again, as {key}=... or, from the "
        f"environment, as '{key}=${{oc.env:NAME}}'."
    )


def _offers(target: Callable[..., Any], name: str) -> tuple[Offers, Any] | None:
    """The mark and the type of an argument that takes a factory. A subclass may pass it on through `**`."""
    for each in target.__mro__[:-1] if isinstance(target, type) else [target]:
        parameters, takes_any = _parameters(each)
        if name in parameters or not takes_any:
            annotation = parameters[name].annotation if name in parameters else None
            return next(((mark, annotation) for mark in get_args(annotation) if isinstance(mark, Offers)), None)
    return None


def _check_factory(key: str, value: Any, offers: Offers, annotation: Any) -> Any:
    if offers.keys_of_each is not None and is_component(value):
        raise UserError(f"{key} holds components by name: write {key}.NAME._target_={value['_target_']}.")
    if offers.keys_of_each is not None and isinstance(value, dict):
        kept = {name: each for name, each in value.items() if each is not None}
        return {name: _check_one_factory(f"{key}.{name}", each, offers, Callable) for name, each in kept.items()}
    return _check_one_factory(key, value, offers, annotation)


def by_name(key: str, listed: list[Any]) -> Config:
    """`[mine.add]` is short for `{add: {_target_: mine.add}}`."""
    nodes = [each if is_component(each) else {"_target_": str(each)} for each in listed]
    if len(named := {short_name(node): node for node in nodes}) < len(nodes):
        raise UserError(f"{key} lists two of the same name: give each its own, as {key}.NAME._target_=module.name.")
    return named


def _check_one_factory(key: str, value: Any, offers: Offers, annotation: Any) -> Any:
    if is_component(value):
        target = locate(value["_target_"], key)
        parameters = {} if isinstance(target, type) else _parameters(target)[0]
        given = list(parameters)[: offers.positional]
        if parameters.keys() & offers.by_name:
            given = [name for name, each in parameters.items() if each.default is each.empty and name not in value]
        return check_node(key, value, [*offers.names, *given], offers.keys_of_each or ())
    try:
        return check_type(key, value, annotation)
    except UserError as error:
        problem = (
            f"{key} has no _target_." if isinstance(value, dict) else str(error).replace("callable", "a component")
        )
        by_group = f"{group}=NAME or " if is_group(group := key.replace(".", "/")) else ""
        raise UserError(f"{problem} Choose one with {by_group}{key}._target_=module.name.") from None


def _check_value(key: str, value: Any, annotation: Any) -> Any:
    if is_component(value):
        return check_node(key, value)
    if isinstance(value, dict) and any(map(is_component, value.values())):
        return {name: _check_value(f"{key}.{name}", item, Any) for name, item in value.items()}
    return value if annotation in (Any, inspect.Parameter.empty) else check_type(key, value, annotation)


def _build_inside(key: str, value: Any) -> Any:
    if is_component(value):
        return build(value, key)
    if isinstance(value, dict):
        return {name: _build_inside(f"{key}.{name}", item) for name, item in value.items()}
    return value


def _plain(value: Any) -> Any:
    """As YAML would give it back."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else str(value)


@cache
def _parameters(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether it takes any other."""
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # annotations that exist only for a type checker
        signature = inspect.signature(target)
    named = {
        name: each.replace(annotation=Any) if isinstance(each.annotation, str) else each
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    return named, any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
