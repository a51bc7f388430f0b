"""lmexp from Python. Overrides are written as on the command line, and `config_dir` is `--config-dir`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmexp import guest
from lmexp.config.composition import Composer, choices_of
from lmexp.config.keys import key_of
from lmexp.config.overrides import quote
from lmexp.console import say
from lmexp.contracts import Metrics, Tokenizer
from lmexp.errors import UserError, advice_in_python, for_the_caller
from lmexp.launch import jobs
from lmexp.launch.inheriting import inherited_config, inherited_tokenizer
from lmexp.launch.session import is_leader
from lmexp.run.evaluation import evaluation_config
from lmexp.run.opening import Origin, derived_origin
from lmexp.store import RunFolder
from lmexp.store.folder import RunResult, Step
from lmexp.store.records import write_records
from lmexp.weights.exporting import export_run
from lmexp.weights.loading import load_model, with_weights
from lmexp.weights.own_code import runnable_config

if TYPE_CHECKING:
    from lmexp.models import LanguageModel

AnyPath = str | os.PathLike[str]
ConfigDirs = AnyPath | Sequence[AnyPath] | None


def train(*overrides: str, config_dir: ConfigDirs = None, data: Iterable[Any] | None = None) -> RunResult:
    """Start a run, or continue the one in `run.dir`. `data` is a `datasets.Dataset` or a list of records."""
    with _call(overrides, config_dir) as dirs:
        if data is not None:
            overrides = _with_records(overrides, dirs, data)
        composer = Composer(dirs, quiet=not is_leader())
        composed = composer.with_hydra(overrides)
        origin = Origin(list(overrides), choices_of(composed.hydra), command=_command(["train"], overrides, dirs))
        return RunResult.of(jobs.train(composer.resolve(composed), origin))


def resume(path: AnyPath, *overrides: str, config_dir: ConfigDirs = None) -> RunResult:
    """Continue a run from its folder alone. The overrides may change only how it is carried out."""
    with _call(overrides, config_dir) as dirs:
        folder = _folder(path)
        if "run.dir" in map(key_of, overrides):
            raise UserError("A run resumes in its own folder: move the folder, or use `lmexp fork`.")
        config = inherited_config(runnable_config(folder, dirs), overrides, dirs, run_dir=str(folder.path))
        origin = Origin(list(overrides), command=_command(["resume", path], overrides, dirs))
        return RunResult.of(jobs.train(config, origin, saved_tokenizer=inherited_tokenizer(folder, overrides)))


def fork(path: AnyPath, *overrides: str, step: Step = None, config_dir: ConfigDirs = None) -> RunResult:
    """Start a new run from the checkpoint of `step`, by default the latest."""
    with _call(overrides, config_dir, step) as dirs:
        parent = _folder(path)
        checkpoint = parent.checkpoint(step)
        frozen = runnable_config(parent, dirs, checkpoint.step)
        was_tuned = bool(frozen["init_from"]) or "init_from" in map(key_of, parent.provenance["overrides"])
        frozen |= {"fork_from": str(checkpoint.path.absolute()), "init_from": None}
        config = inherited_config(frozen, overrides, dirs, run_dir=None, was_tuned=was_tuned)
        origin = derived_origin(parent, overrides, checkpoint.step)
        origin.command = _command(["fork", path, "--step", str(checkpoint.step)], overrides, dirs)
        return RunResult.of(jobs.train(config, origin, saved_tokenizer=inherited_tokenizer(parent, overrides)))


def open_run(path: AnyPath) -> RunResult:
    """A run as its folder has it now, even while it trains."""
    with _call():
        return RunResult.read(_folder(path))


def evaluate(
    model: AnyPath, *overrides: str, step: Step = None, config_dir: ConfigDirs = None, weights: str = "model"
) -> Metrics:
    """Score a run, a Hugging Face folder or a hub model. `weights` may be "ema"."""
    with _call(overrides, config_dir, step) as dirs:
        config = evaluation_config(_expanded(model), with_weights(overrides, weights), step, dirs)
        if metrics := jobs.evaluate(config, names_data=any(key_of(each).startswith("data") for each in overrides)):
            return metrics
    raise UserError("The data has no validation split with targets: set data.val_path, or name another eval.")


def load(
    model: AnyPath, *overrides: str, step: Step = None, config_dir: ConfigDirs = None, weights: str = "model"
) -> tuple[LanguageModel, Tokenizer]:
    """A plain module in eval mode, whose call on input ids gives logits. It is on the CPU unless `hw` is given."""
    with _call(overrides, config_dir, step) as dirs:
        device = [] if "hw" in map(key_of, overrides) else ["hw=cpu"]
        return load_model(_expanded(model), [*device, *with_weights(overrides, weights)], step, dirs)


def export(
    path: AnyPath,
    out: AnyPath,
    *overrides: str,
    step: Step = None,
    config_dir: ConfigDirs = None,
    weights: str = "model",
    average: int | str | None = None,
    dtype: str | None = None,
    adapter: bool = False,
) -> Path:
    """Write a run's model to a new or empty folder, as `lmexp export` does, and return that folder."""
    with _call(overrides, config_dir, step) as dirs:
        folder, mean_of = Path(_expanded(out)), None if average is None else str(average)
        if note := export_run(_expanded(path), folder, overrides, dirs, step, weights, mean_of, dtype, adapter)["note"]:
            say(for_the_caller(note))
        return folder


@contextmanager
def _call(overrides: Sequence[str] = (), config_dir: ConfigDirs = None, step: Step = None) -> Iterator[list[str]]:
    if not isinstance(step, Integral | None) and step != "best":
        raise UserError(f"Give the step as a whole number or as 'best', not as {step!r}.")
    if wrong := [each for each in overrides if not isinstance(each, str)]:
        raise UserError(f"Give each override as a string of its own, such as 'train.steps=20', not as {wrong[0]!r}.")
    given = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir or []
    dirs = [str(Path(each).expanduser()) for each in given]
    with guest.as_guest(dirs), advice_in_python(not guest.owns_process):
        yield dirs


def _with_records(overrides: Sequence[str], dirs: list[str], data: Iterable[Any]) -> tuple[str, ...]:
    """The file lies beside the run's folder, since a cache may be cleared and the run has to find it again."""
    keys, composer = set(map(key_of, overrides)), Composer(dirs, quiet=True)
    if "data.path" in keys:
        raise UserError("Give the data as data=... or as data.path, and not both.")
    config = composer.resolve(composer.with_hydra([*overrides, "++data.path=records"]))
    file, kind = write_records(data, Path(str(config["run"]["dir"] or "runs/new")).expanduser().absolute().parent)
    is_chosen = "data" in keys or config["data"]["_target_"] != "lmexp.data.Stdlib"
    return (*[f"data={kind}"] * (not is_chosen), *overrides, f"data.path={quote(file)}")


def _folder(path: AnyPath) -> RunFolder:
    return RunFolder(Path(_expanded(path)))


def _expanded(path: AnyPath) -> str:
    """As text, since it may be a hub name."""
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Give a run or a model by its path or name, not as {path!r:.60}.")
    return os.path.expanduser(path)  # noqa: PTH111


def _command(words: list[AnyPath], overrides: Sequence[str], dirs: list[str]) -> list[str]:
    """The shell's equivalent of a call, for the run's provenance."""
    return ["lmexp", *(os.fspath(each) for each in words), *overrides, *(f"--config-dir={each}" for each in dirs)]
