"""Write checkpoints in the background, and remove those that are no longer needed."""

import importlib
import json
import shutil
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lmexp.errors import RunError
from lmexp.ranks import from_all_ranks, own_rank
from lmexp.store.checkpoint import MANIFEST, Checkpoint, checksum, list_checkpoints, manifest_checksum
from lmexp.store.files import FORMAT_VERSION, PARTIAL, flush, write_atomically
from lmexp.store.lock import check_lock
from lmexp.store.metrics import Ranking


def expired(checkpoints: list[Checkpoint], keep: int, ranking: Ranking) -> list[Checkpoint]:
    """All but the latest, the best and the permanent. One saved amid skipped steps displaces no other."""
    checkpoints = list(filter(_is_readable, checkpoints))  # any other may be the best, or permanent
    sound = [each for each in checkpoints if each.manifest.get("sound")]
    best_steps = ranking.best_of(each.step for each in sound)
    best = [each for each in sound if each.step in best_steps]
    permanent = [each for each in checkpoints if each.manifest.get("permanent")]
    return [each for each in checkpoints[:-1] if each not in sound[-keep:] + best + permanent]


def _is_readable(checkpoint: Checkpoint) -> bool:
    try:
        return checkpoint.manifest is not None
    except RunError:
        return False


class AsyncCheckpointWriter:
    """Every rank makes the same calls. At most one save is under way."""

    def __init__(self, folder: Path, keep: int, keep_every: int | None, ranking: Ranking) -> None:
        self.folder, self.keep, self.keep_every, self.ranking = folder, keep, keep_every, ranking
        self.rank = own_rank()
        # A group of its own, since its collectives run beside those of training.
        self.group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None
        if self.rank == 0:
            for leftover in folder.glob(f"{PARTIAL}*"):
                shutil.rmtree(leftover)

    def save(self, step: int, state: dict[str, Any], details: dict[str, Any]) -> None:
        """Takes over `state`, a `snapshot`. `details` go into the manifest."""
        self.wait()
        # Here and not in the thread, or training could meet one of torch's modules half imported.
        for module in ("torch.distributed.checkpoint", "torch.utils.serialization"):
            importlib.import_module(module)
        self.pending = self.thread.submit(self._write, step, state, details)

    def check(self) -> None:
        """Raise if a save has failed by now."""
        if self.pending and self.pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def _write(self, step: int, state: dict[str, Any], details: dict[str, Any]) -> None:
        import torch.distributed.checkpoint as dcp

        final = self.folder / f"step_{step}"
        partial = final.with_name(PARTIAL + final.name)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        check_lock(final)
        try:
            planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)  # or it would open device 0
            dcp.save(state, storage_writer=writer, planner=planner, process_group=self.group, no_dist=not self.group)
        except dcp.CheckpointException as failure:  # raised on every rank
            check_lock(final)
            shutil.rmtree(partial, ignore_errors=True)
            rank, (error, _) = min(failure.failures.items())
            while error.__context__ and not isinstance(error, OSError):
                error = error.__context__
            raise RunError(
                f"Rank {rank} could not write {final}: {error}. Earlier checkpoints are untouched: "
                "free some space or fix the disk, then repeat the command."
            ) from None
        state.clear()
        check_lock(final)
        files = self._checksums(partial)
        if self.rank == 0:
            details["permanent"] = bool(self.keep_every and step % self.keep_every == 0)
            manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files} | details
            write_atomically(partial / MANIFEST, json.dumps(manifest | {"seal": manifest_checksum(manifest)}, indent=1))
            self._publish(partial, final)

    def _checksums(self, folder: Path) -> dict[str, str]:
        """Each rank reads back only what it wrote."""
        own = [*folder.glob(f"__{self.rank}_*"), *([folder / ".metadata"] if self.rank == 0 else [])]
        by_rank = from_all_ranks({path.name: checksum(path) for path in own}, self.group)
        return {name: value for files in by_rank for name, value in files.items()}

    def _publish(self, partial: Path, final: Path) -> None:
        flush(partial, self.folder.parent / "metrics.jsonl")
        partial.rename(final)
        flush(self.folder)  # before any older one goes
        for checkpoint in expired(list_checkpoints(self.folder), self.keep, self.ranking):
            checkpoint.remove()
