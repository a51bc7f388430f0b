"""What every strategy does with a step's rows before the first forward pass."""

import torch
import torch.distributed as dist

from lmexp.contracts import IGNORED, Batch, Share, derive_seed
from lmexp.parallel.spec import TrainSpec


def split(batch: Batch, size: int) -> list[Batch]:
    """Micro-batches of `size` rows. Tokens are counted for the whole step, so theirs are left at 0."""
    parts = (slice(start, start + size) for start in range(0, len(batch.input_ids), size))
    positions = batch.positions
    return [
        Batch(batch.input_ids[rows], batch.targets[rows], None if positions is None else positions[rows], 0)
        for rows in parts
    ]


def count_targets_and_tokens(batch: Batch, dp_group: dist.ProcessGroup | None) -> tuple[int, int]:
    """Over the ranks that share gradients, on the host. Dividing by a rank's own count would weigh rows unevenly."""
    counts = torch.tensor([int((batch.targets != IGNORED).sum()), batch.tokens])
    if dp_group is not None:
        dist.all_reduce(counts, group=dp_group)
    targets, tokens = counts.tolist()
    return targets, tokens


def seed_forward(spec: TrainSpec, step: int, share: Share, stage: int) -> None:
    """Dropout differs by step, rows and stage, and agrees between the ranks that split a layer."""
    spec.hardware.seed(derive_seed(spec.seed, "forward", step, share.first, stage))


def seed_update(spec: TrainSpec, step: int, replica: int = 0, shard: int = 0) -> None:
    """Ranks that hold copies of a shard must round it alike, or the copies would drift apart."""
    spec.hardware.seed(derive_seed(spec.seed, "update", step, replica, shard))
