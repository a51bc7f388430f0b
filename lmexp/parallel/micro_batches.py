"""What every strategy does with a step's rows before the first forward pass."""

import torch
import torch.distributed as dist

from lmexp.contracts import IGNORED, Batch, Share, derive_seed
from lmexp.parallel.layout import Workload


def split(batch: Batch, size: int) -> list[Batch]:
    """Micro-batches of `size` rows. Tokens are counted for the whole step, so theirs are left at 0."""
    parts = (slice(start, start + size) for start in range(0, len(batch.input_ids), size))
    positions = batch.positions
    return [
        Batch(batch.input_ids[rows], batch.targets[rows], None if positions is None else positions[rows], 0)
        for rows in parts
    ]


def count_targets_and_tokens(batch: Batch, data_group: dist.ProcessGroup | None) -> tuple[int, int]:
    """Over the ranks that share gradients, on the host. Dividing by a rank's own count would weigh rows unevenly."""
    counts = torch.tensor([int((batch.targets != IGNORED).sum()), batch.tokens])
    if data_group is not None:
        dist.all_reduce(counts, group=data_group)
    targets, tokens = counts.tolist()
    return targets, tokens


def seed_forward(workload: Workload, step: int, share: Share, stage: int) -> None:
    """Dropout differs by step, rows and stage, and agrees between the ranks that split a layer."""
    workload.hardware.seed(derive_seed(workload.seed, "forward", step, share.first, stage))


def seed_update(workload: Workload, step: int, replica: int = 0, shard: int = 0) -> None:
    """Ranks that hold copies of a shard must round it alike, or the copies would drift apart."""
    workload.hardware.seed(derive_seed(workload.seed, "update", step, replica, shard))
