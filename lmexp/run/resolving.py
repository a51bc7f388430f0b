"""Resolving a config, second half: open the data and the model, and decide each `auto` that depends on them."""

from __future__ import annotations

import copy
import re
import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from lmexp.config import Config
from lmexp.config.components import build_part, locate, with_resolved
from lmexp.config.keys import AUTO, flatten, start_of, starts_trained
from lmexp.config.schema import check_group
from lmexp.contracts import Dataset
from lmexp.data import Bpe, load_tokenizer
from lmexp.errors import UserError
from lmexp.objectives.tools import schema_of
from lmexp.store import RunFolder, is_run
from lmexp.weights.loading import context_of, stated_length

if TYPE_CHECKING:
    from lmexp.data.order import BatchSizes
    from lmexp.models import LanguageModel
    from lmexp.objectives import Objective

DEFAULT_STEPS = 400
MOST_PASSES = 4  # up to which repeated text is nearly as good as new (arXiv 2305.16264)
LONGEST_DEFAULT_WINDOW = 2048  # RoPE models claim lengths that few devices could score
NARROWEST = 64  # a toy model is tuned at the rate of this width
UNTRANSFORMED = (
    "Validation reads the records as they are in the files. If they need the transform too, add "
    "'data.val_transform=${data.transform}'."
)


def resolve_data(config: Config, saved_tokenizer: Path | None = None) -> tuple[Config, Dataset]:
    def find_context() -> int | None:
        return context_of(config, tokenizer.vocab_size)

    reply_tokens = config["objective"].get("max_new_tokens", 0)
    offered = {"reply_tokens": reply_tokens, "tool_schemas": _tool_schemas(config["objective"])}
    source = build_part(config, "data", **offered, find_context=cache(find_context))
    tokenizer = load_tokenizer(str(saved_tokenizer)) if saved_tokenizer else build_part(config, "tokenizer")
    try:
        if isinstance(tokenizer, Bpe) and not tokenizer.is_trained:
            tokenizer = _kept_bpe(config, tokenizer.vocab_size) or tokenizer.trained_on(source)
        dataset = source.load(tokenizer)
    except UserError as error:
        names_row, keys = re.match(r".*:\d+: ", str(error)), " ".join(flatten(config["data"], "."))
        if names_row and ".transform." in keys and ".val_transform." not in keys and "transform " not in str(error):
            raise UserError(f"{error}\n{UNTRANSFORMED}") from None
        if not (saved_tokenizer and names_row):
            raise
        # A run has trained on these files, so this row is new, or an earlier release let it pass.
        fork = f"lmexp fork {shlex.quote(str(saved_tokenizer.parent))}"
        raise UserError(f"{error}\nMended files are other data, so then go on with: {fork} [overrides].") from None
    return with_resolved(config, data=source, tokenizer=dataset.tokenizer), dataset


def _kept_bpe(config: Config, size: int) -> Bpe | None:
    """Trained weights keep the BPE of their run or export, since a new one would give their ids other meanings."""
    start = start_of(config)
    if not (start or starts_trained(config)):
        return None
    folder = RunFolder(run).tokenizer_path if start and is_run(run := Path(start).parent.parent) else start
    kept = folder and Path(folder, "tokenizer.json").expanduser().is_file() and load_tokenizer(folder)
    if not (isinstance(kept, Bpe) and kept.size == size):
        raise UserError("The starting weights were trained with another tokenizer: leave tokenizer=auto to take it.")
    return kept


def _tool_schemas(objective: Config) -> list[Config]:
    tools = objective.get("tools") if hasattr(locate(objective["_target_"]), "policy_loss") else None
    return [schema_of(name, locate(node["_target_"])) for name, node in (tools or {}).items()]


def unread_dataset(config: Config) -> Dataset:
    """No rows: only the tokenizer, and what the config says of their length."""
    return Dataset([], [], build_part(config, "tokenizer"), stated_length(config), False, 0, {}, kind=None)


def with_room_for_tokens(config: Config, dataset: Dataset) -> Config:
    """A vocabulary that came with the starting weights grows by the tokens that a chat template adds."""
    size = config["model"].get("vocab_size")
    if (
        not (size and (config["init_from"] or config["fork_from"]) and dataset.largest_id >= size)
        or "vocab_size" in config["run"]["model_overrides"]
    ):
        return config
    return config | {"model": config["model"] | {"vocab_size": max(size, dataset.tokenizer.vocab_size)}}


def tuning_optimizer(config: Config, model: LanguageModel, objective: Objective) -> Config:
    """The objective gives Adam's rate. The others' are those that move a weight about as far."""
    from lmexp.optim.groups import update_rule

    optimizer = copy.deepcopy(config["optimizer"])
    width = max([NARROWEST, *(min(weight.shape[-2:]) for weight in model.parameters() if weight.ndim > 1)])
    rate = objective.adapter_rate if config["adapter"] else objective.rate_times_width / width
    factor = {"muon": 0.2 * width**0.5, "sgd": 100.0}.get(update_rule(locate(optimizer["_target_"])), 1.0)
    for node, value in ((optimizer, rate * factor), (optimizer.get("adamw"), rate)):
        if isinstance(node, dict) and node.get("lr") == AUTO:
            node["lr"] = float(f"{value:.2g}")
    return check_group("optimizer", optimizer)


def default_length(config: Config, dataset: Dataset, batch_sizes: BatchSizes, updates: int) -> Config:
    """Trained weights would only memorise rows that they saw again."""
    if any(config["train"][unit] for unit in ("steps", "epochs", "tokens")):
        return {}
    steps, rows = DEFAULT_STEPS, dataset.rows_per_epoch or _rows_of_mix(dataset)
    return {"steps": min(steps, batch_sizes.steps_for(rows) * updates) if rows and starts_trained(config) else steps}


def evals_with_windows(evals: Config, model: LanguageModel, seq_len: int) -> Config:
    """The same for a run, its base and its export, whatever rows each was last trained on."""
    window = model.context_length or min(model.trained_length or seq_len, LONGEST_DEFAULT_WINDOW)
    return {name: node | {"window": window} if node.get("window") == AUTO else node for name, node in evals.items()}


def _rows_of_mix(dataset: Dataset) -> int | None:
    """As many as its sources have together, unless one is a stream."""
    counts = [source.rows_per_epoch or 0 for source in dataset.sources.values()]
    return sum(counts) if all(counts) else None
