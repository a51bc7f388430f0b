"""What goes into a checkpoint, and under which names."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from lmexp.contracts import Cursor, Strategy
from lmexp.ranks import from_all_ranks
from lmexp.shards import local
from lmexp.store.checkpoint_writer import AsyncCheckpointWriter
from lmexp.sync import Replicas
from lmexp.training.progress import Progress
from lmexp.training.snapshot import snapshot


class RankReport(NamedTuple):
    """What each rank tells the others before a save."""

    finite: bool  # its weights
    skipped_in_a_row: int
    shards: dict[str, Any]  # its part of the cursor


class CheckpointManager:
    """Every rank makes the same calls."""

    def __init__(
        self,
        writer: AsyncCheckpointWriter,
        strategy: Strategy,
        sync: Replicas,
        saved_step: int | None,
        frozen_weights: dict[str, str],
    ) -> None:
        """`frozen_weights` has the fingerprints of those that a checkpoint depends on and does not hold."""
        self.fixed_details = {"frozen_weights": frozen_weights} if frozen_weights else {}
        self.writer, self.strategy, self.sync, self.saved_step = writer, strategy, sync, saved_step
        self.wait, self.check, self.note = writer.wait, writer.check, writer.ranking.note

    def has(self, step: int) -> bool:
        return step in (0, self.saved_step)  # the seed is all that step 0 needs

    def save(self, progress: Progress, cursor: Cursor) -> bool:
        """Starts the save, unless a weight is not finite."""
        self.writer.wait()  # two snapshots at once would double the memory
        state = self._snapshot()
        finite = all(_is_finite(value) for name, value in state.items() if name.startswith("model/"))
        ranks = from_all_ranks(RankReport(finite, progress.skipped_in_a_row, cursor.shards), self.writer.group)
        if not all(rank.finite for rank in ranks):
            return False
        shards = {key: value for rank in ranks for key, value in rank.shards.items()}
        details = {
            "progress": asdict(progress),
            "cursor": {"rows": cursor.rows, "shards": shards},
            "sound": not any(rank.skipped_in_a_row for rank in ranks),
        }
        self.writer.save(progress.step, state, details | self.fixed_details)
        self.saved_step = progress.step
        return True

    def _snapshot(self) -> dict[str, Any]:
        """With several replicas, each has a prefix of its own, and `model/` and `ema/` are their means."""
        own = self.strategy.state() | {f"sync/{name}": value for name, value in self.sync.state().items()}
        if self.strategy.peers is None:
            return snapshot(own, self.writer.group)
        own = snapshot({f"replica_{self.strategy.replica}/{name}": own[name] for name in own}, self.writer.group)
        for prefix, weights in self.strategy.versions.items():
            with weights(), self.sync.averaged():
                state = self.strategy.state().items()
                mean = {name.removeprefix("model/"): value for name, value in state if name.startswith("model/")}
                own |= snapshot({(prefix or "model/") + name: mean[name] for name in mean}, self.writer.group)
        return own


def _is_finite(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or bool(local(value).isfinite().all())
