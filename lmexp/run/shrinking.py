"""A small version of an experiment that keeps its components and options."""

import copy
import math
from typing import Any

from lmexp.config import Config, apply_overrides
from lmexp.config.components import locate
from lmexp.optim.low_bit import LowBitAdamW
from lmexp.run.parts import Run
from lmexp.run.setup import resolve_setup

STEPS = 4
SEQ_LEN = 32
# By the built-in decoder's names, then by those of Hugging Face configs.
SIZES = {
    ("width", "hidden_size", "n_embd"): 64,
    ("layers", "num_hidden_layers", "n_layer"): 2,
    ("heads", "num_attention_heads", "n_head"): 4,
    ("kv_heads", "num_key_value_heads"): 2,
    ("head_width", "head_dim"): 16,
    ("mlp_width", "intermediate_size", "n_inner"): 128,
}


def shrink(config: Config, processes: int = 2) -> tuple[Config, list[str]]:
    """The config for the CPU, with a batch that `processes` can share, and notes on what had to be left out."""
    config, notes = resolve_setup(config | {"hw": {"_target_": "lmexp.hardware.Cpu"}}).config, []
    overrides = ["hw=cpu", "precision=fp32", "logger=none", "eval=loss", "eval.loss.limit=7"]
    if config["quantize"]:
        overrides.append("quantize=none")
        notes.append("Quantization is off: its rounding magnifies the last bit of any sum.")
    optimizer = locate(config["optimizer"]["_target_"], "optimizer")
    if isinstance(optimizer, type) and issubclass(optimizer, LowBitAdamW):
        overrides += ["optimizer=adamw", f"optimizer.lr={config['optimizer']['lr']}"]
        notes.append(f"AdamW stands in for {optimizer.__name__}, whose rounding is random.")
    if "config" in config["model"]:  # a Hugging Face model's sizes are known only once it is opened
        config = copy.deepcopy(Run(config).config)
        config["model"] |= {"pretrained": False}
        _shrink_sizes(config["model"]["config"])
    _shrink_sizes(config["model"])
    # Dropout's draws follow the layout.
    config["model"] |= {key: 0.0 for key in config["model"] if key.endswith("dropout")}
    layout = config["parallel"]
    layout |= {key: 2 for key in ("stages", "tp", "replicate") if layout.get(key, 1) != 1}
    layout |= {key: None for key in ("param_dtype", "reduce_dtype") if key in layout}
    if config["data"]["_target_"] in ("lmexp.data.Stdlib", "lmexp.data.Text"):  # other rows cannot be recut
        config["data"]["seq_len"] = min(config["data"]["seq_len"], SEQ_LEN)
    _shrink_intervals(config)
    config["sync"]["replicas"] = next((count for count in range(2, processes + 1) if processes % count == 0), 1)
    config["train"] |= {"batch_size": math.lcm(8, 2 * processes), "micro_batch_size": None, "compile": False}
    config |= {"init_from": None, "fork_from": None}
    config["profile"]["enabled"] = False
    return apply_overrides(config, overrides), notes


def _shrink_sizes(node: dict[str, Any]) -> None:
    for names, size in SIZES.items():
        node |= {name: size for name in names if node.get(name)}
    if node.get("layer_types"):
        node["layer_types"] = node["layer_types"][:2]


def _shrink_intervals(config: Config) -> None:
    for node in (each for each in config["sync"].values() if isinstance(each, dict)):
        node |= {key: min(node[key], most) for key, most in (("every", 2), ("delay", 1)) if key in node}
    if "warmup_steps" in config["schedule"]:
        config["schedule"] |= {"warmup_steps": 2, "warmup_fraction": None}
    config["train"] |= {"steps": STEPS, "epochs": None, "tokens": None, "stop_at": None, "log_every": 1}
    config["checkpoint"] |= {"every": None, "every_minutes": None, "keep_every": None}
