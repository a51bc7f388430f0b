"""Sample a continuation, in one process."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import torch
from torch import Tensor

from lmexp.contracts import Tokenizer
from lmexp.errors import RunError, UserError
from lmexp.models.base import LanguageModel


def generate_text(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = 50,
    seed: int = 0,
) -> str:
    """The text after the prompt, up to a stop token. A temperature of 0 takes the likeliest token."""
    ids = [int(token) for token in prompt_ids] or [opening_id(tokenizer)]
    sampler = Sampler(tokenizer.vocab_size, temperature, top_k, seed)
    was_training = model.training
    try:
        sampled = islice(continuation(model.eval(), ids, sampler), max_tokens)
        new_ids = list(takewhile(lambda token: token not in tokenizer.stop_ids, sampled))
    finally:
        model.train(was_training)
    # Decoded alone, a SentencePiece continuation would lose the space that starts it.
    prompt, whole = tokenizer.decode(ids), tokenizer.decode(ids + new_ids)
    return whole.removeprefix(prompt) if whole.startswith(prompt) else tokenizer.decode(new_ids)


def opening_id(tokenizer: Tokenizer) -> int:
    for token in (tokenizer.start_id, tokenizer.separator_id):
        if token is not None:
            return token
    raise UserError("This tokenizer has no token to start from: give a --prompt that is not empty.")


class Sampler:
    """Draws from a generator of its own, so that sampling never moves a run's random state."""

    def __init__(self, vocab_size: int, temperature: float, top_k: int | None, seed: int) -> None:
        self.vocab_size, self.temperature, self.top_k = vocab_size, temperature, top_k
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> int:
        logits = logits[: self.vocab_size].cpu().double()  # a padded embedding has rows that are no token
        if not logits.max().isfinite():
            raise RunError("The model's logits are not finite: its weights have diverged.")
        if self.temperature == 0:
            return int(logits.argmax())
        best, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((best - best[0]) / self.temperature).softmax(dim=0)
        return int(ids[torch.multinomial(chances, 1, generator=self.generator)])


@torch.no_grad()
def continuation(model: LanguageModel, prompt_ids: list[int], sampler: Sampler) -> Iterator[int]:
    device = next(model.parameters()).device
    window = model.context_length or model.trained_length
    seen = prompt_ids[-window:] if window else list(prompt_ids)
    cache: dict = {}
    while True:
        seen.append(sampler(model.next_logits(torch.tensor([seen], device=device), cache)[0]))
        yield seen[-1]
        if window and len(seen) > window:
            # Sliding moves every position and so voids the cache: do it by a quarter, and not every token.
            seen, cache = seen[-(window - window // 4) :], {}
