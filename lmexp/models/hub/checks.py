"""Open an export as a user would, to see that it holds the model and the tokenizer that were trained."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lmexp.console import no_logged_warnings, warn
from lmexp.contracts import Tokenizer, Weights
from lmexp.errors import UserError
from lmexp.models.base import LanguageModel

# The row that two models are compared on is as long as these allow.
MOST_TOKENS, FEWEST_TOKENS, MOST_LOGITS, MOST_MULTIPLICATIONS = 2048, 64, 2**24, 2**37
TOLERANCE = 1e-4  # of the largest logit; rounding in fp32 moves it by about 1e-6

SAMPLE_TEXT = "It's 2024:  WE'RE paying $1,234.50 (cafe\u0301, caf\xe9, 東京)!\n\n\tdef f(x):\r\n    return x  "
TOKENIZER_CODE = '''"""Has AutoTokenizer take tokenizer.json as it is, and not rebuild it by the model's family."""

from transformers import PreTrainedTokenizerFast


class Tokenizer(PreTrainedTokenizerFast):
    pass
'''


class LazyTensor(Tensor):
    """Holds no values: each operation reads them anew, so a model of any size runs in the memory of one weight."""

    read: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, read: Callable[[], Tensor]) -> "LazyTensor":
        lazy = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        lazy.read = read
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # which is how it becomes a parameter
            return cls(args[0], args[0].read)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def sample_ids(model: LanguageModel, seq_len: int | None = None) -> Tensor:
    """One row of random tokens: as long as those in training, unless that would take minutes."""
    parameters = sum(weight.numel() for weight in model.parameters())
    affordable = max(FEWEST_TOKENS, min(MOST_LOGITS // model.vocab_size, MOST_MULTIPLICATIONS // parameters))
    limits = [MOST_TOKENS, affordable, model.context_length, seq_len or model.trained_length]
    length = min(limit for limit in limits if limit)
    return torch.randint(model.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))


def streamed_logits(model: LanguageModel, weights: Weights, ids: Tensor, dtype: torch.dtype) -> Tensor | None:
    """In fp32, from the weights as `dtype` rounds them. None if the model does not run here. `model` is unchanged."""

    @lru_cache(maxsize=1)
    def read(name: str) -> Tensor:
        weight = weights.read(name)
        return (weight.to(dtype).float() if weight.is_floating_point() else weight).contiguous()

    lazy: dict[str, Tensor] = {
        name: nn.Parameter(LazyTensor(weight, partial(read, name)), requires_grad=False)
        for name, weight in model.named_parameters()
    }
    was_training = model.training
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return torch.func.functional_call(model.eval(), lazy, ids).float()
    except (UserError, OSError):
        raise
    except Exception as error:  # from code of any kind, such as a kernel that needs a GPU
        warn(f"The export's logits cannot be checked, since {type(model).__name__} fails on the CPU: {error!r:.200}")
        return None
    finally:
        model.train(was_training)


def same_logits(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return ours is theirs
    largest = float(ours.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(ours, theirs, rtol=0, atol=TOLERANCE * largest, equal_nan=True)


def check_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """For some families, such as Qwen2, AutoTokenizer puts in rules of its own unless the folder has an `auto_map`."""
    if not _tokenizer_fault(tokenizer, folder):
        return
    if (file := folder / "tokenizer_config.json").exists():
        auto_map = {"AutoTokenizer": [None, "tokenization_plain.Tokenizer"]}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"auto_map": auto_map}, indent=2))
        (folder / "tokenization_plain.py").write_text(TOKENIZER_CODE)
    if fault := _tokenizer_fault(tokenizer, folder):
        raise UserError(f"Nothing was exported, since AutoTokenizer would not stand for the run's tokenizer: {fault}")


def _tokenizer_fault(tokenizer: Tokenizer, folder: Path) -> str | None:
    from transformers import AutoTokenizer

    try:
        with no_logged_warnings():  # of a model type that only lmexp knows
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # from any of several parsers
        return f"it fails with {error!r:.200}."
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    pieces = np.flatnonzero(tokenizer.byte_lengths()).tolist()
    for text in (SAMPLE_TEXT, tokenizer.decode(pieces[:: len(pieces) // 1000 + 1])):
        with suppress(UserError):  # an alphabet may lack some of the characters
            ids = start + tokenizer.encode([text])[0].tolist()
            theirs = loaded.encode(text, verbose=False)[: len(ids)]  # some append an end token, as in the original
            if theirs != ids:
                return f"it splits {text!r:.60} into other tokens."
    return None
