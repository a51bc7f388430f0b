"""Whether the loss that a model returns is that of its logits, summed over the rows."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional

from lmexp.errors import UserError
from lmexp.models.base import LanguageModel, StagedModel
from lmexp.models.kernels.loss import LMHead
from lmexp.models.leaks import confirmed, differ
from lmexp.models.meta import without_chance
from lmexp.models.weights import generator_for

OTHER_LOGITS, OWN_TERM, NOT_A_SUM, CHANGES_BUFFERS = "other logits", "own term", "not a sum", "changes buffers"
TOLERANCE = 1e-5  # of the loss
PLAIN_HEAD = (
    "To change the logits, make head.output an nn.Linear, or a subclass with forward(hidden): that layer and its "
    "hooks always see logits. To change the loss, write an objective."
)


def check_hooks(model: LanguageModel) -> None:
    for name, module in model.named_modules():
        returns_loss = not name or isinstance(module, LMHead) or (name == "head" and isinstance(model, StagedModel))
        if returns_loss and (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks):
            raise UserError(
                f"A hook on {name or 'the model'} would be given the loss in place of logits, since that is what "
                f"{type(module).__name__} returns in training. {PLAIN_HEAD}"
            )


def _has_changed(old: Tensor, new: Tensor) -> bool:
    return old.shape != new.shape or differ(new, old, 0)


@torch.no_grad()
def loss_findings(model: LanguageModel, length: int, packed: bool) -> list[str]:
    """Of a model that has weights."""
    positions = torch.arange(length).repeat(2, 1) if packed or model.needs_positions else None
    fused: list[Tensor] = []  # what each call of the fused head returned

    def call(ids: Tensor, targets: Tensor | None = None, rows: slice = slice(None)) -> Tensor:
        fused.clear()
        with without_chance():
            return model(
                ids[rows], None if positions is None else positions[rows], None if targets is None else targets[rows]
            )

    def trial(seed: int) -> list[str]:
        ids, targets = torch.randint(model.vocab_size, (2, 2, length), generator=generator_for(seed, "ids"))
        logits, buffers = call(ids).float(), [each.clone() for each in model.buffers()]
        is_repeatable = not differ(call(ids), logits)
        if any(map(_has_changed, buffers, model.buffers())):
            return [CHANGES_BUFFERS]
        if not is_repeatable:
            return []
        expected = functional.cross_entropy(logits.mT, targets, reduction="sum")
        of_rows = sum(call(ids, targets, slice(row, row + 1)) for row in range(2))
        loss = call(ids, targets)
        # A model may give the head a chunk at a time, or call it again for other targets.
        losses = [each for each in fused if each.ndim == 0]
        is_theirs = any(not differ(each, expected, TOLERANCE) for each in (*losses, sum(losses, torch.zeros(()))))
        found = {
            OTHER_LOGITS: loss.numel() > 1 or bool(losses and not is_theirs),
            OWN_TERM: differ(loss, expected, TOLERANCE),
            NOT_A_SUM: loss.numel() == 1 and differ(torch.as_tensor(of_rows), loss, TOLERANCE),
        }
        return [name for name in found if found[name]]

    with ExitStack() as stack:
        for head in (each for each in model.train().modules() if isinstance(each, LMHead)):
            stack.enter_context(head.register_forward_hook(lambda layer, inputs, output: fused.append(output)))
        return confirmed(trial)
