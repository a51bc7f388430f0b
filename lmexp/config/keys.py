"""A config's dotted keys, and which of them make up the experiment."""

import difflib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

from lmexp.dotted_keys import flatten

Config = dict[str, Any]


PART_GROUPS = ("model/attention", "model/mlp", "model/block", "model/norm", "model/embedding", "model/head")
AUTO = "auto"  # decided by `run/resolving.py`, once the model and the data are open
ADAPTER_KEYS = ("rank", "alpha", "rslora", "match", "dropout", "also_train", "per_layer")
INNER_GROUPS = (*PART_GROUPS, "data/transform")  # each holds a component, or by default none
BUILT_IN = Path(str(files("lmexp.conf")))
ALTERNATIVES = (("train.steps", "train.epochs", "train.tokens"), ("schedule.warmup_steps", "schedule.warmup_fraction"))
LAYOUT_NODES = ("parallel", "hw", "logger", "monitor", "eval", "checkpoint", "profile", "run", "hydra")
LAYOUT_KEYS = (
    *("train.micro_batch_size", "train.stop_at", "train.log_every", "train.max_skipped_steps"),
    *("train.compile", "train.activation_checkpointing", "train.deterministic"),
)


class FrozenConfig(dict[str, Any]):
    """`copy.deepcopy` gives a plain dictionary that may be edited."""

    def __init__(self, node: dict[str, Any]) -> None:
        super().__init__({key: FrozenConfig(each) if isinstance(each, dict) else each for key, each in node.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A run's config is frozen: change a copy of it, and make another run from that.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_path(key: str) -> bool:
    return key.endswith((".path", "_path", "piqa.labels", "hellaswag.labels")) or key in (
        "init_from",
        "fork_from",
        "tokenizer.name",
        "objective.teacher",
    )


def is_layout(key: str) -> bool:
    """Whether the key only says how a run is carried out or watched."""
    return key.replace("/", ".").partition(".")[0] in LAYOUT_NODES or key in LAYOUT_KEYS or _is_patience(key)


def _is_patience(key: str) -> bool:
    """It says when to give up, and never changes which rows a run trains on."""
    return key.startswith("data.") and key.endswith(".max_bad_rows")


def experiment_of(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that a resume may not change. Files are held to their fingerprints, and not to their paths."""
    return {
        key: value
        for key, value in flatten(config).items()
        if value is not None
        and not is_layout(key)
        and not key.startswith(("tokenizer.", "model.default_tokenizer.", "adapter.base_path"))
        and not (is_path(key) and key.startswith("data."))
    }


def changed_values(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[Any]]:
    """Both values of each key that differs between two flat dictionaries."""
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """One line for each of them."""
    return [f"{key}: {old!r:.80} -> {new!r:.80}" for key, (old, new) in sorted(changed_values(before, after).items())]


def is_group(key: str) -> bool:
    return (BUILT_IN / key).is_dir() and not key.startswith("hydra")


def suggestion(wrong: str, known: Sequence[str], prefix: str = "") -> str:
    if close := difflib.get_close_matches(wrong.lower(), known, n=1):
        return f" Did you mean {prefix}{close[0]}?"
    return f" It has: {', '.join(known)}." if known else " It has none."


def start_of(config: Config) -> str:
    """The path of the weights that the run goes on from, or an empty string."""
    return config["fork_from"] or config["init_from"] or ""


def starts_trained(config: Config) -> bool:
    return bool(config["init_from"] or config["model"].get("pretrained"))
