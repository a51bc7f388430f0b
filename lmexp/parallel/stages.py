"""Messages between the stages of a pipeline, outside the engines' training steps."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.contracts import Batch


def connect_stages(group: dist.ProcessGroup, device: torch.device) -> None:
    """Reach both neighbours, both ways. NCCL gives a pair's lone messages a communicator apart from batched ones."""
    stage, messages = group.rank(), []
    for peer in (stage - 1, stage + 1):
        if 0 <= peer < group.size():
            for operation in (dist.isend, dist.irecv) if stage < peer else (dist.irecv, dist.isend):
                messages.append(dist.P2POp(operation, torch.zeros(1, device=device), group=group, group_peer=peer))
    for message in messages:
        message.op(message.tensor, message.peer, group).wait()
    for work in dist.batch_isend_irecv(messages):
        work.wait()


def score_through_stages(
    stage: Callable[..., Tensor],
    batch: Batch,
    ranks: Sequence[int],
    width: int,
    dtype: torch.dtype,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Each row's loss on the last of the global `ranks`, zeros on the others. `stage` is called like a model.

    The training engines freeze their shapes, and evaluation rows have any length. `group` is the one in which
    the engine sends, whose communicators exist.
    """
    index = ranks.index(dist.get_rank())
    inputs = batch.input_ids
    if index > 0:
        inputs = torch.empty(*inputs.shape, width, dtype=dtype, device=inputs.device)
        dist.recv(inputs, ranks[index - 1], group)
    outputs = stage(inputs, batch.positions, batch.targets, per_row=True)
    if index == len(ranks) - 1:
        return outputs
    dist.send(outputs.to(dtype).contiguous(), ranks[index + 1], group)
    return torch.zeros(len(inputs), device=inputs.device)
