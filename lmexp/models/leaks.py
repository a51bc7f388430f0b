"""Whether a token's logits depend on tokens that it may not see. Such a model's loss is too good to be true."""

from collections.abc import Callable

import torch
from torch import Tensor

from lmexp.models.base import LanguageModel
from lmexp.models.meta import seeded
from lmexp.models.weights import generator_for, materialise

NOISE = 0.1  # on every weight, to open the gates and projections that start at zero
TOLERANCE = 1e-4  # of the largest logit
ADVICE = (
    "Mix tokens only in an attention or a block, with context.attend, context.visible or context.positions. "
    "An MLP and a norm must treat each token alone."
)


def find_leaks(model: LanguageModel, weight: Callable[[str], Tensor], seq_len: int, packed: bool) -> list[str]:
    """Changes some tokens, and looks at the logits of others. It uses up the meta `model`."""

    def noisy(name: str) -> Tensor:
        value = weight(name)
        return value + NOISE * torch.randn(value.shape, generator=generator_for(0, name))

    model = materialise(model, noisy)
    ids = torch.randint(model.vocab_size, (2, seq_len), generator=generator_for(0, "ids"))
    place, row = torch.arange(seq_len).expand(2, -1), torch.arange(2)[:, None].expand(-1, seq_len)
    cuts = sorted({1, seq_len // 3, seq_len // 2, seq_len - 1} - {0})
    plain = place if model.needs_positions else None
    # Each with the tokens that change, and the positions that the rows are given.
    trials = [("later tokens", place >= cut, plain) for cut in cuts] + [("other rows", row == 1, plain)]
    for cut in cuts if packed else ():
        positions = place.where(place < cut, place - cut)
        trials += [("later tokens", place > cut, positions), ("other documents of a row", place < cut, positions)]

    @torch.no_grad()
    def leaks(changed: Tensor, positions: Tensor | None, training: bool) -> bool:
        logits = []
        for tokens in (ids, ids.where(~changed, (ids + 1) % model.vocab_size)):
            with seeded(0):
                logits.append(model.train(training)(tokens, positions)[~changed])
        return not torch.allclose(
            logits[0], logits[1], rtol=0, atol=TOLERANCE * float(logits[0].abs().max()), equal_nan=True
        )

    found = (name for name, changed, at in trials if leaks(changed, at, True) or leaks(changed, at, False))
    return list(dict.fromkeys(found))
