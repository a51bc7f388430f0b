"""Bring a stored config up to date: a key that it lacks means what the code did when it was written."""

import copy
from typing import Any

from lmexp.dotted_keys import flatten


def _was_wrapped(model: dict[str, Any]) -> bool:
    """Whether the first release ran it in transformers' code, where the built-in decoder might now take over."""
    config = flatten(model.get("config") or {})
    kind = config.get("model_type")
    may_slide = kind == "mistral" or config.get("use_sliding_window")
    return bool(
        kind in ("gemma3_text", "mixtral", "olmo2", "olmoe", "qwen3_moe")
        or (may_slide and config.get("sliding_window", True))
        or any(key.startswith("rope_") and value == "yarn" for key, value in config.items())
    )


ADDED_KEYS: dict[str, dict[str, Any]] = {
    "": {
        "init_weights": "model",
        "objective": {"_target_": "lmexp.objectives.CrossEntropy", "z_loss": 0.0},
        "adapter": None,
        "monitor": {},
    },
    "train": {
        "batch_ramp": [],
        "param_groups": [],
        "schedules": [],
        "freeze": [],
        "ema_decay": None,
        "skip_spikes": None,
        "skip_steps": [],
        "patience": None,
    },
    "run": {"model_overrides": []},
    "lmexp.adapters.Lora": {"also_train": None, "per_layer": None},
    "lmexp.data.Text": {"max_bad_rows": 0},
    "lmexp.models.Decoder": {
        "branch_norms": "before",
        "zero_centered_gains": False,
        "scale_embeddings": False,
        "causal": True,
    },
    "lmexp.models.hugging_face": {"wrapped": _was_wrapped, "balance": None},
    "lmexp.optim.Muon": {"coefficients": "jordan", "neuron_beta": None, "cautious_decay": False},
    "lmexp.parallel.Mesh": {"cp": 1, "ep": 1, "sequence_parallel": False},
    "lmexp.quantize.Fp8": {"experts": True},
}
"""The keys added since format version 1, each with the value that does what was done without it, or a function that
finds it from the node.

They are listed under a component's `_target_`, or under a section such as "train"; "" is the top level.
"""


def migrate(node: dict[str, Any], section: str = "") -> dict[str, Any]:
    inner = {
        key: migrate(value, f"{section}.{key}".lstrip(".")) if isinstance(value, dict) else value
        for key, value in node.items()
    }
    added = ADDED_KEYS.get(str(node.get("_target_", section)), {})
    missing = {key: value for key, value in added.items() if key not in node}
    return inner | {key: value(node) if callable(value) else copy.deepcopy(value) for key, value in missing.items()}
