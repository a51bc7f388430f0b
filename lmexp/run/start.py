"""Where a run's weights and state come from: its own checkpoint, a parent's, `init_from`, or the seed."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lmexp.config.keys import differences, flatten
from lmexp.config.stored import checked_config, experiment_changes, with_gained_arguments
from lmexp.contracts import Cursor, Metrics, Weights
from lmexp.data import load_tokenizer
from lmexp.data.forking import Parent, cursor_of_fork
from lmexp.errors import UserError
from lmexp.run.inputs import build_part
from lmexp.run.parts import Run
from lmexp.store import Checkpoint, RunFolder, find_checkpoint
from lmexp.store.metrics import Records
from lmexp.store.secrets import is_hidden
from lmexp.training.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor

    from lmexp.store.tensors import StoredTensors

# Model options that leave a weight's meaning alone.
HARMLESS = ("dropout", "vocab_size", "default_tokenizer", "freeze_embeddings", "name", "pretrained", "init")


@dataclass
class Start:
    initial_weight: Callable[[str], Tensor]
    saved: StoredTensors | None = None  # this replica's
    progress: Progress = field(default_factory=Progress)
    cursor: Cursor = field(default_factory=Cursor)
    records: Iterable[Metrics] = ()  # the metrics so far
    parent: Checkpoint | None = None  # of a fork that has no checkpoint of its own yet
    notes: Sequence[str] = ()  # for the user

    @property
    def last_logged_step(self) -> int:
        """A step whose evaluation was cut short has yet to be logged."""
        return self.progress.step - bool(self.progress.unlogged)


def find_start(run: Run, own: Checkpoint | None, replica: int = 0, parent: Checkpoint | None = None) -> Start:
    """Opens and checks the source, but reads no weight yet."""
    from lmexp.models import starting_weights

    if own:
        _check_same_weights(run, own)
        return _continue_from(own, _state_of(own, replica))
    if run.config["fork_from"]:
        return _fork(run, parent or find_checkpoint(run.config["fork_from"]), replica)
    if run.config["init_from"]:
        source: Weights | None = _open_weights(run, run.config["init_from"])
    else:
        source = run.model.open_pretrained(run.model) if run.model.open_pretrained else None
    start = Start(starting_weights(run.model, run.config["seed"], source))
    if source and run.trains:
        _check_added_tokens_train(run, source)
    return start


def _check_same_weights(run: Run, checkpoint: Checkpoint) -> None:
    """The config is the same, but edited code may have added, removed or resized a parameter."""
    saved, built = checkpoint.tensors.under("model/").shapes, run.model.parameter_shapes()
    if changed := [name for name in saved | built if saved.get(name) != built.get(name)]:
        raise UserError(
            f"The model no longer has the weights of {checkpoint.path}. Go on with the code that trained it, or "
            "choose another run.dir:\n"
            + "\n".join(
                f"  {name}: {saved.get(name, 'absent')} -> {built.get(name, 'absent')}" for name in changed[:10]
            )
        )


def _check_added_tokens_train(run: Run, source: Weights) -> None:
    """A token is new if the weights lack its row, or if the data added it, perhaps in a row of padding."""
    for name, weight in run.model.named_parameters():
        if name in run.model.vocabulary_names() and not weight.requires_grad:
            known = min(source.shapes[name][0], build_part(run.config, "tokenizer").vocab_size)
            if added := [run.tokenizer.decode([id_]) for id_ in range(known, run.tokenizer.vocab_size)]:
                raise UserError(
                    f"{name} is frozen, so the model could not learn the added tokens {', '.join(added[:5])}, nor to "
                    "stop at one. Set model.freeze_embeddings=false, or use a template that adds no token."
                )


def _state_of(checkpoint: Checkpoint, replica: int) -> StoredTensors:
    own = checkpoint.tensors.under(f"replica_{replica}/")
    return own if own.stored_names else checkpoint.tensors


def _continue_from(checkpoint: Checkpoint, saved: StoredTensors) -> Start:
    progress = Progress(**checkpoint.manifest["progress"])
    start = Start(saved.under("model/").read, saved, progress, Cursor(**checkpoint.manifest["cursor"]))
    start.records = Records(RunFolder(checkpoint.run_path).metrics_path, start.last_logged_step)
    return start


def _fork(run: Run, checkpoint: Checkpoint | None, replica: int) -> Start:
    """Keeps whatever of the parent's state still has its meaning."""
    from lmexp.models import starting_weights

    if checkpoint is None:
        raise UserError(f"The parent checkpoint is gone: point fork_from={run.config['fork_from']} at it.")
    parent = RunFolder(checkpoint.run_path)
    before = parent.config
    if run.steps <= checkpoint.step:
        raise UserError(
            f"The fork starts after step {checkpoint.step}, and would end at step {run.steps}: set "
            f"train.steps above {checkpoint.step}, or take an earlier --step."
        )
    weights = _weights_of_run(run, checkpoint)
    starting_weights(run.model, run.config["seed"], weights)  # for its account of names and shapes that differ
    if weights.shapes != run.model.parameter_shapes():
        source = shlex.quote(str(checkpoint.path))
        raise UserError(f"A fork keeps its parent's shapes: to grow the vocabulary, use init_from={source}.")

    changes = experiment_changes(before, run.config)

    def same(*prefixes: str) -> bool:
        return not any(change.startswith(prefixes) for change in changes)

    if before["sync"].keys() == run.config["sync"].keys() and same("sync.replicas", "sync.sparta."):
        saved = _state_of(checkpoint, replica)
    else:  # all start from the old replicas' mean
        saved = (_state_of(checkpoint, 0) | checkpoint.tensors).where(lambda name: not name.startswith("sync/"))
    if not same("optimizer._target_", "optimizer.amsgrad", "precision", "quantize"):
        saved = saved.where(lambda name: not name.startswith("optimizer/"))
    start = _continue_from(checkpoint, saved)
    start.parent, start.progress.skipped_in_a_row = checkpoint, 0
    read = Parent(start.cursor, before["data"], parent.provenance["fingerprints"]["train"])
    changed_keys = [change.partition(": ")[0] for change in changes]
    start.cursor, start.notes = cursor_of_fork(read, run.dataset.train, run.fingerprints["train"], changed_keys)
    same_rows = start.cursor.rows == read.cursor.rows
    if not (run.config["train"]["steps"] or (same_rows and same("train.batch_size"))):
        raise UserError(
            "This fork changes the rows of a step, so epochs and tokens no longer say where it ends: "
            f"give train.steps, counting the parent's {checkpoint.step}."
        )
    return start


def _open_weights(run: Run, source: str) -> Weights:
    from lmexp.models import open_weights

    checkpoint = find_checkpoint(source)
    if checkpoint:
        return _weights_of_run(run, checkpoint)
    return open_weights(
        source, run.model, meant=[key.partition(".")[0] for key in run.config["run"]["model_overrides"]]
    )


def _weights_of_run(run: Run, checkpoint: Checkpoint) -> Weights:
    """Shapes do not show a changed head count or a reordered alphabet, so compare the runs too."""
    folder = RunFolder(checkpoint.run_path)
    weights, meant = checkpoint.tensors.under("model/"), run.config["run"]["model_overrides"]
    before, after = (
        {key: value for key, value in flatten(config["model"]).items() if not key.startswith(HARMLESS)}
        for config in (with_gained_arguments(checked_config(folder), run.config), run.config)
    )
    unchecked = [key for key in before if is_hidden(key, before[key])]
    growing = run.model.vocabulary_names()
    shapes = run.model.parameter_shapes()
    if shapes.keys() == weights.shapes.keys() and all(shapes[n] == weights.shapes[n] for n in shapes.keys() - growing):
        unchecked += [key for key in before | after if any(f"{key}.".startswith(f"{each}.") for each in meant)]
    if changes := differences(before, after | {key: before.get(key) for key in unchecked}):
        raise UserError(
            f"{folder.path} holds another model than this run's. Override the model to match, or, where a "
            "change is meant and keeps every shape, give its key on the command line:\n"
            + "\n".join(f"  model.{change}" for change in changes[:10])
        )
    theirs, ours = load_tokenizer(str(folder.tokenizer_path)), run.tokenizer
    shared_ids = range(min(theirs.vocab_size, ours.vocab_size))
    if theirs.fingerprint != ours.fingerprint and any(theirs.decode([i]) != ours.decode([i]) for i in shared_ids):
        raise UserError(f"{folder.path} was trained with another tokenizer: leave tokenizer=auto to take it.")
    return weights
