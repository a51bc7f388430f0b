"""How many rows generate at once."""

from typing import NamedTuple

import torch

from lmexp.models.base import LanguageModel
from lmexp.models.cache import SPARE_TOKENS
from lmexp.models.decoder import Decoder

# Prompts and replies together, on a CPU. Without a cache, each of them has its logits.
TOKENS_PER_BATCH = {"cached": 2**14, "whole": 2**11}
ON_ACCELERATORS = 4  # times as many, where no budget says more
MOST_ROWS = 256
WIDTHS_IN_A_BLOCK = 32  # that a token's values take at most, while it passes
MASK_BYTES = 6  # for each pair of a prompt's tokens
FREE_SHARE = 0.8  # the rest is for the logits, the draws and the kernels


class Budget(NamedTuple):
    """Of one device's memory."""

    spare_bytes: float
    cache_bytes: float  # for each token
    passing_bytes: float  # for each token of a pass
    holds_whole_weights: bool = True  # whether sharded ones are gathered only once
    holds_matrices: bool = False  # whether an adapter's base is decoded, and merged with it, only once


def budget_of(model: LanguageModel, spare_bytes: float, element_size: int, ranks: int, holds_whole: bool) -> Budget:
    """`ranks` share the cache. Another kind of model is taken to have keys as wide as its embedding."""
    if isinstance(model, Decoder):
        width, keys = model.width, model.config.key_width
    else:
        width = keys = min((model.get_parameter(name).size(-1) for name in model.vocabulary_names()), default=0)
    cache = 2 * keys * len(model.block_order()) * element_size / ranks
    return Budget(spare_bytes, cache, WIDTHS_IN_A_BLOCK * width * element_size, holds_whole)


def budget_now(model: LanguageModel, device: torch.device) -> Budget | None:
    """For a model that is whole on its device."""
    if device.type != "cuda":
        return None
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return budget_of(model, FREE_SHARE * free, next(model.parameters()).element_size(), 1, True)


def rows_at_once(budget: Budget | None, device_type: str, caches: bool, in_one_pass: int, length: int) -> int:
    """Of rows that grow to `length` tokens."""
    rows: float = TOKENS_PER_BATCH["cached" if caches else "whole"] * (1 if device_type == "cpu" else ON_ACCELERATORS)
    rows /= length
    if budget and caches:
        row_bytes = (length + SPARE_TOKENS) * budget.cache_bytes
        row_bytes += in_one_pass * (budget.passing_bytes + MASK_BYTES * in_one_pass)
        rows = min(budget.spare_bytes / row_bytes, rows if device_type == "cpu" else MOST_ROWS)
    return min(max(int(rows), 1), MOST_ROWS)
