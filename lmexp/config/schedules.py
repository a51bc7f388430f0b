"""`train.schedules`: numeric keys that move with the step.

A constructor may keep a key under any name, or scale it. So the component is built with several of the key's values,
and the numbers that differ between those builds are the ones that each step sets.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, chain
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from lmexp.config.keys import Config
from lmexp.config.schema import check_group
from lmexp.errors import UserError
from lmexp.store import RunFolder

if TYPE_CHECKING:
    from lmexp.parallel.optimizer_state import NamedOptimizerState

GROUPS, OWN = "<groups>", "<own>"  # of an optimizer
NOT_SEARCHED = ("params", "param_groups", "resolved_config")
ADVICE = "In a class of your own, keep the key as an attribute, and compute with that attribute where it is used"

Path = tuple[str | int, ...]
"""From a config or a component to a value in it, through keys, indices and attributes."""


def with_largest(config: Config) -> Config:
    """Checks the schedules. A run is planned, traced and built with the largest value of each one's key."""
    keys = [each["key"] for each in config["train"]["schedules"]]
    for schedule in config["train"]["schedules"]:
        key, values, times = schedule["key"], schedule["values"], schedule.get("steps") or schedule.get("fractions", [])
        if {"steps", "fractions"} <= schedule.keys() or len(times) != len(values) or times != sorted(times):
            raise _refusal(key, "give it either steps or fractions, in rising order, and one for each value")
        group, *inside = path = _path_of(key)
        if group not in ("optimizer", "objective", "model") or not inside or keys.count(key) > 1:
            raise _refusal(key, "name a key of the optimizer, the objective or the model, and each key once")
        for value in sorted(map(float, values), key=abs):
            try:
                node = _with(config[group], inside, value)
            except (LookupError, TypeError):
                raise _refusal(key, "the config has no such key") from None
            if type(typed := reduce(_child, inside, check_group(group, node))) not in (int, float):
                raise _refusal(key, "it is not a number")
        config = _with(config, path, typed)
    # So they may differ from the starting weights' own.
    meant = [*config["run"]["model_overrides"], *(key[6:] for key in keys if key.startswith("model."))]
    return _with(config, ("run", "model_overrides"), list(dict.fromkeys(meant)))


def values_at(config: Config, step: int, steps: int) -> dict[str, float]:
    """In a run of so many `steps`. A key that takes whole numbers is rounded."""
    values = {}
    for each in config["train"]["schedules"]:
        import numpy as np  # which `--help` and a misspelt key do not wait for

        value = float(np.interp(step, each.get("steps") or np.multiply(each["fractions"], steps), each["values"]))
        values[each["key"]] = round(value) if _is_whole(config, each["key"]) else value
    return values


def with_values(config: Config, values: Mapping[str, float]) -> Config:
    for key, value in values.items():
        config = _with(config, _path_of(key), value)
    return config


def as_trained(config: Config, folder: RunFolder, step: int | None) -> Config:
    """The folder's config, with the values that it had at a checkpoint."""
    return with_values(config, values_at(config, step, folder.provenance.get("steps", 0))) if step else config


class Place(NamedTuple):
    """A number in a component, which is `offset + slope * value` for each value of the key."""

    key: str
    path: Path
    offset: float
    slope: float
    kind: type  # int, float, or a tensor of one number


class Schedules:
    def __init__(self, config: Config, steps: int, build: Callable[[str, Config], Any]) -> None:
        """`build` makes a group's component anew from a config, and an optimizer as `by_parameter` has it."""
        self.at = partial(values_at, config, steps=steps)
        self.places: dict[tuple[str, Path], Place] = {}
        self.held: dict[tuple[int, Path], tuple[Any, Place, Any]] = {}  # with the object that has each, and a device
        for schedule in config["train"]["schedules"]:
            group = schedule["key"].partition(".")[0]
            for place in _places_of(config, schedule["key"], schedule["values"], partial(build, group)):
                if (other := self.places.setdefault((group, place.path), place)) is not place:
                    raise _refusal(place.key, f"one number is made from both it and {other.key}: schedule only one")

    def attach(self, group: str, component: Any, compiled_on: Any = None) -> None:
        """A model must still be whole."""
        for (owner, path), place in self.places.items():
            if owner == group:
                self._hold(component, path, place, compiled_on)

    def moves_numbers_of(self, group: str) -> bool:
        """Plain ones, which a compiled graph takes for constants."""
        return any(owner == group and place.kind in (int, float) for (owner, _), place in self.places.items())

    def attach_optimizer(self, state: "NamedOptimizerState") -> None:
        """It has only this rank's parameters. What is a function of the step is kept out of its checkpoints."""
        component = by_parameter(state.optimizer, {name: weight for weight, name in state.names.items()})
        for (owner, path), place in self.places.items():
            if owner == "optimizer" and path[0] == OWN and component[GROUPS]:
                state.not_saved.add(str(path[-1]))
                self._hold(component, path, place)
            elif owner == "optimizer" and path[0] == GROUPS and path[1] in component[GROUPS]:
                state.not_saved.add(str(path[2]))
                # Each step finds a group's rate from the one that it began with.
                self._hold(component, (*path[:2], "initial_lr") if path[2] == "lr" else path, place)

    def move_to(self, step: int) -> None:
        values = self.at(step)
        for holder, (key, (name, *inside), offset, slope, kind), compiled_on in self.held.values():
            entries, value = holder if isinstance(holder, dict) else vars(holder), offset + slope * values[key]
            if kind not in (int, float):
                value = reduce(_child, inside, entries[name]).new_full((), value)
            elif compiled_on:
                value = _for_compiler(value, kind, compiled_on)
            elif kind is int:
                value = round(value)
            entries[name] = _with(entries.get(name), inside, value)

    def _hold(self, component: Any, path: Path, place: Place, compiled_on: Any = None) -> None:
        holders = [*accumulate(path[:-1], _child, initial=component)]
        depth = max(depth for depth, each in enumerate(holders) if not isinstance(each, list | tuple))
        self.held[id(holders[depth]), path[depth:]] = holders[depth], place._replace(path=path[depth:]), compiled_on


def by_parameter(optimizer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's groups differ with the layout, and each parameter's settings do not."""
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    return {GROUPS: {name: groups[each] for name, each in weights.items() if each in groups}, OWN: optimizer}


def _places_of(config: Config, key: str, values: Sequence[float], build: Callable[[Config], Any]) -> list[Place]:
    from lmexp.models import LanguageModel
    from lmexp.objectives import Objective

    # What a component declares to lmexp is read once, before launch.
    declared = vars(LanguageModel if key.startswith("model.") else Objective)
    low, high = min(values), max(values)
    tried: set[Any] = {low, high, *(low + share * (high - low) for share in (0.3, 0.7))}
    points = sorted({round(each) if _is_whole(config, key) else float(each) for each in tried})
    if len(points) == 1:  # the config has that value
        return []
    if 0 in points and len(points) > 2 and not key.startswith("model."):
        points.remove(0)  # where a constructor may take a short cut. A model is also loaded with that value
    builds, places = [], []
    for point in points:
        seen: dict[int, Any] = {}
        builds.append(dict(_leaves(build(with_values(config, {key: point})), (), seen)))
    for path in {path: None for each in builds for path in each}:
        found = [each.get(path) for each in builds]
        if all(each == found[0] for each in found):
            continue
        if path[0] in declared or not (place := _fitted(key, path, points, found)):
            name = ".".join(str(each) for each in path if each not in ("_modules", "_parameters", "_buffers", OWN))
            raise _refusal(key, f"the constructor makes {name} from it, which cannot follow the key. {ADVICE}")
        places.append(place)
    read = _words_after_constructors(seen.values())
    if not any(each.path[0] == GROUPS or _name_of(each.path) in read for each in places):
        raise _refusal(key, f"no method reads it after the constructor, so it would have no effect. {ADVICE}")
    return places


class _Number(NamedTuple):
    value: float
    kind: type


def _fitted(key: str, path: Path, points: list[float], found: list[Any]) -> Place | None:
    """If what was found at these values of the key are numbers on a line."""
    import numpy as np

    if not all(isinstance(each, _Number) for each in found):
        return None
    numbers = np.array([each.value for each in found])
    slope = float(numbers[-1] - numbers[0]) / (points[-1] - points[0])
    offset = found[-1].value - slope * points[-1]
    is_line = np.allclose(offset + slope * np.array(points), numbers, rtol=1e-6, atol=1e-6 * np.ptp(numbers))
    return Place(key, path, offset, slope, found[-1].kind) if is_line else None


def _leaves(node: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """All that an object holds, in a form that can be compared. `seen` gains the objects on the way."""
    import numpy as np
    import torch

    from lmexp.models.config import DecoderConfig

    if isinstance(node, torch.Tensor):
        is_constant = not (isinstance(node, torch.nn.Parameter) or node.is_meta)
        if is_constant and not node.ndim and node.is_floating_point() and node.isfinite():
            yield path, _Number(node.item(), torch.Tensor)
        else:
            yield path, (node.shape, is_constant and hash(node.detach().double().cpu().numpy().tobytes()))
    elif type(node) in (int, float) and math.isfinite(node):
        yield path, _Number(node, type(node))
    elif isinstance(node, str | int | float | np.ndarray | np.generic):
        yield path, np.asarray(node).tobytes()
    elif isinstance(node, partial | FunctionType):  # what these have captured cannot be set
        named = node.keywords if isinstance(node, partial) else inspect.getclosurevars(node).nonlocals
        captured = [*getattr(node, "args", ()), *named.values()]
        yield path, [*_leaves([each for each in captured if isinstance(each, int | float | torch.Tensor)], (), {})]
    elif isinstance(node, list | tuple):
        for index, each in enumerate(node):
            yield from _leaves(each, (*path, index), seen)
    elif isinstance(node, dict) or not (id(node) in seen or isinstance(node, type | ModuleType)):
        seen[id(node)] = node
        for name, each in (node if isinstance(node, dict) else getattr(node, "__dict__", {})).items():
            is_used_up = isinstance(node, DecoderConfig) and callable(each)  # the factory of a part
            if isinstance(name, str) and name not in NOT_SEARCHED and not is_used_up:
                yield from _leaves(each, (*path, name), seen)


def _words_after_constructors(objects: Iterable[Any]) -> set[Any]:
    """The attributes and keys that their methods name, leaving out the methods that only a constructor calls."""
    methods = defaultdict[str, set[Any]](set)
    for kind in {kind for each in objects for kind in type(each).__mro__}:
        for name, each in vars(kind).items():
            for function in (each, inspect.unwrap(getattr(each, "fget", each))):
                methods[name].update(_words_in(getattr(function, "__code__", None)))
    early = methods.pop("__init__", set()) | methods.pop("__post_init__", set())
    called, words = methods.keys() - early - {"__repr__", "__eq__", "extra_repr"}, set[Any]()
    while called:
        words.update(*map(methods.pop, called))
        called = words & methods.keys()
    return words


def _words_in(code: Any) -> Iterator[Any]:
    if isinstance(code, CodeType):
        yield from (*code.co_names, *code.co_consts)
        yield from chain.from_iterable(map(_words_in, code.co_consts))


def _for_compiler(value: float, kind: type, device: Any) -> Any:
    """A plain number would be a constant of the compiled graph."""
    import torch
    from torch.fx.experimental.sym_node import DynamicInt

    return DynamicInt(round(value)) if kind is int else torch.full((), value, dtype=torch.float32, device=device)


def _path_of(key: str) -> Path:
    return tuple(int(each) if each.isdecimal() else each for each in key.split("."))


def _name_of(path: Path) -> str:
    return [each for each in path if isinstance(each, str)][-1]


def _is_whole(config: Config, key: str) -> bool:
    return isinstance(reduce(_child, _path_of(key), config), int)


def _child(node: Any, name: Any) -> Any:
    return (node if isinstance(node, dict | list | tuple) else vars(node))[name]


def _with(node: Any, path: Sequence[Any], value: Any) -> Any:
    """A copy of nested dictionaries, lists and tuples."""
    if not path:
        return value
    if isinstance(node, dict):
        return node | {path[0]: _with(node.get(path[0]), path[1:], value)}
    entries = list(node)
    entries[path[0]] = _with(node[path[0]], path[1:], value)
    return getattr(node, "_make", type(node))(entries)


def _refusal(key: str, reason: str) -> UserError:
    return UserError(f"train.schedules cannot move {key}: {reason}.")
