"""Before launch: check a run against its folder, and make the folder ready for it."""

import platform
import shlex
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from lmexp.config import stored
from lmexp.config.keys import key_of, start_of
from lmexp.config.kinship import KIND, VALIDATES_ON, kind_of
from lmexp.console import abbreviate, warn, warn_once
from lmexp.data import load_tokenizer
from lmexp.data.overlap import check_fit_to_train
from lmexp.data.sources.chat import ROWS_VERSION
from lmexp.errors import UserError
from lmexp.run.lineage import leak_into
from lmexp.run.parts import Run
from lmexp.run.start import Start, find_start
from lmexp.store import Checkpoint, RunFolder, find_run
from lmexp.store.checkpoint import list_checkpoints
from lmexp.store.code import copy_path, write_copy
from lmexp.store.files import writing
from lmexp.store.kept import checksums_of_inputs, keep, with_kept, with_originals
from lmexp.store.metrics import Records
from lmexp.store.outputs import check_answers_files, check_output
from lmexp.store.provenance import describe_software, without_unused_diffs
from lmexp.store.secrets import redact_config
from lmexp.user_code import checksums_of, imported_sources, inline_checksums, targets_in
from lmexp.weights.companions import find_companions, keep_companions
from lmexp.weights.own_code import check_code

READ_ANEW = (
    "If you did not change the files, the cause is that {release} made this run. It read some {rows} wrongly: "
    "{faults}. `lmexp data` shows the rows as they are now."
)
FAULTS = {
    "lmexp.data.Chat": ("chat rows", "their reasoning, loss masks, tool calls, chat_template_kwargs or special tokens"),
    "lmexp.data.Preference": ("pairs", "their prompts, labels, chat_template_kwargs or special tokens"),
    "lmexp.data.Prompts": ("prompts", "their system messages, tools, chat_template_kwargs or special tokens"),
}


@dataclass
class Origin:
    """How a run was asked for."""

    overrides: list[str] = field(default_factory=list)
    choices: dict[str, Any] = field(default_factory=dict)  # each group's option
    sweep: str | None = None
    parent: dict[str, Any] | None = None
    command: list[str] = field(default_factory=lambda: ["lmexp", *sys.argv[1:]])


@dataclass(frozen=True)
class Attempt:
    """What the workers are to do: all that they know besides the folder's files."""

    run: Run
    folder: RunFolder
    checkpoint: Checkpoint | None
    parent: Checkpoint | None = None  # a fork's: the very one that was verified, though its run may train on
    ended: bool = False  # finished or diverged already, so there is nothing to do


def derived_origin(source: RunFolder, overrides: Sequence[str], fork_step: int | None = None) -> Origin:
    """Of a run that starts from another's config."""
    earlier = source.provenance
    parent = fork_step and as_parent(source, fork_step)
    given = {key_of(each): each.partition("=")[2] for each in overrides}
    choices = {group: given.get(group, option) for group, option in earlier["choices"].items()}
    return Origin([*earlier["overrides"], *overrides], choices, parent=parent or earlier["parent"])


def as_parent(folder: RunFolder, step: int) -> dict[str, Any]:
    return {"id": folder.provenance["id"], "path": str(folder.path.absolute()), "step": step}


def new_folder_name(prefix: str = "") -> Path:
    return Path("runs", f"{prefix}{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}")


def experiment_hash(run: Run) -> str:
    return stored.experiment_hash(redact_config(run.config), run.fingerprints)


def check_against(run: Run, folder: RunFolder, origin: Origin | None = None) -> Start | None:
    """Make every refusal that needs no lock. If the folder has no checkpoint, that opens the run's start."""
    folder.check_ours()
    if not folder.started:
        check_output(f"The run's folder, run.dir={folder.path},", folder.path, run.config, is_folder=True)
    check_answers_files(run.config, folder.path)
    check_code(run.config, folder, (origin or Origin()).command, is_job=not origin)
    run.check()
    if run.teacher:
        run.teacher.weights()
    if folder.started:
        _check_same_experiment(run, folder)
    else:  # one that has begun goes on as it was
        for note in check_fit_to_train(run.dataset):
            warn_once(note)
        _check_unseen_by_parent(run)
    has_finished = folder.started and (folder.result or {}).get("status") == "finished"
    return None if has_finished or list_checkpoints(folder.checkpoints_path) else find_start(run, None)


@contextmanager
def open_attempt(run: Run, path: Path, origin: Origin) -> Iterator[Attempt]:
    """Holds the folder's lock. Nothing is created unless every check passes."""
    folder = RunFolder(path.expanduser().absolute())
    with ExitStack() as stack:
        if was_started := folder.started:
            stack.enter_context(folder.writer_lock())
        run.hardware.tune_allocator(run.blueprint.parameter_count)  # or reading a base would fragment the heap
        fresh_start = check_against(run, folder, origin)
        run.workload.check_fits(run.dims)
        companions = {} if was_started else find_companions(run.config, run.tokenizer, run.model.pretrained_from)
        if not was_started:  # taking the lock creates the folder, so it had to wait for the checks
            stack.enter_context(folder.writer_lock())
            if folder.started:
                raise UserError(f"Another process has just written to {folder.path}: choose another run.dir.")
        checkpoint = folder.latest_checkpoint()
        if _has_ended(folder, checkpoint):
            _warn_of_lost_weights(folder, checkpoint)
            keep(folder.config, folder.path, run.objective.has_reference)  # which a run of 0.2 has yet to do
            yield Attempt(run, folder, checkpoint, ended=True)
            return
        start = fresh_start or find_start(run, checkpoint)
        _ = run.frozen_fingerprints  # here, so that no worker has to read those weights whole
        _record_attempt(run, folder, origin, start, companions)
        folder.rewind(start.progress.step, start.records)
        run.saved_tokenizer = folder.tokenizer_path
        run.freeze(with_kept(run.config, folder.path))  # the originals may go while the workers start
        yield Attempt(run, folder, checkpoint, start.parent)


def changes_from(folder: RunFolder, run: Run) -> list[str]:
    """What makes `run` another experiment than the folder's."""
    changes = stored.experiment_changes(stored.checked_config(folder, to_continue=True), run.config)
    has_other_keys = bool(changes)
    changes = changes or run.blueprint.changes_from(folder)
    if "rows_version" not in folder.provenance and run.objective.samples and not changes:
        own = load_tokenizer(folder.tokenizer_path).stop_ids
        if further := [run.tokenizer.decode([each]) for each in run.tokenizer.stop_ids if each not in own]:
            changes.append(
                f"its replies now end at {', '.join(further)} too, as the model's generation_config.json says. The "
                "earlier release that made this run let them run on"
            )
    if folder.provenance.get("grading_version") != run.objective.grading_version and not has_other_keys:
        changes.append("its reward now grades replies otherwise: its model has changed, or lmexp's own grading has")
    before = folder.provenance["fingerprints"]
    names = {"train": "training data", "validation": "validation data", "tokenizer": "tokenizer"}
    return changes + [f"the {names[key]} has changed" for key in names if before.get(key) != run.fingerprints.get(key)]


def _check_unseen_by_parent(run: Run) -> None:
    parent = find_run(start_of(run.config))
    if parent and (leak := leak_into(run, parent, runs_its_code=bool(run.config["fork_from"]))):
        raise UserError(
            f"{leak}, and this run starts from those weights, so val/loss would be a training loss. Keep that run's "
            "validation data, or give data.val_path other data."
        )


def _check_same_experiment(run: Run, folder: RunFolder) -> None:
    if changes := changes_from(folder, run):
        read_otherwise = folder.provenance.get("rows_version") != ROWS_VERSION
        if read_otherwise and any("data has changed" in change for change in changes):
            release = "an earlier release" if folder.config_backup else "the first release"
            faults = (FAULTS[each] for each in FAULTS.keys() & targets_in(folder.config["data"]))
            changes += [READ_ANEW.format(release=release, rows=rows, faults=text) for rows, text in faults]
        raise UserError(
            f"{folder.path} holds a different experiment:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"To go on with the change: lmexp fork {shlex.quote(str(folder.path))} [overrides]. "
            "To start afresh, choose another run.dir."
        )


def _has_ended(folder: RunFolder, intact: Checkpoint | None) -> bool:
    status = (folder.result or {}).get("status")
    last_is_damaged = list_checkpoints(folder.checkpoints_path)[-1:] not in ([], [intact])
    return status == "diverged" or (status == "finished" and not last_is_damaged)


def _warn_of_lost_weights(folder: RunFolder, latest: Checkpoint | None) -> None:
    result = folder.result or {}
    if result["status"] == "finished" and (latest is None or latest.step < result["step"]):
        warn(f"The last checkpoint of {folder.path} has been deleted. `lmexp reproduce` trains it anew.")


def _record_attempt(run: Run, folder: RunFolder, origin: Origin, start: Start, companions: dict[str, bytes]) -> None:
    """Write the config and provenance, and a new run's tokenizer and companion files."""
    name = run.config["run"]["name"] or (folder.started and folder.config["run"]["name"])
    name = name or f"{origin.choices.get('model', 'model')}-{abbreviate(run.blueprint.parameter_count)}"
    hardware = {"device": run.hardware.device_type, "processes": run.processes, "platform": platform.platform()}
    sources = imported_sources(run.config)
    checksums = checksums_of(sources) | inline_checksums(run.config)
    attempt = {
        "step": start.progress.step,
        "time": datetime.now().astimezone().isoformat(timespec="milliseconds"),
        "command": origin.command,
        "hardware": hardware,
        "evals": {name: node | {"every": None} for name, node in run.config["eval"].items()},  # how scores were made
        **describe_software(checksums, sources.values()),
    }
    if folder.started:
        earlier = without_unused_diffs(folder.provenance)
        resumes = [*earlier["resumes"], attempt | {"rewound": _rewinds(folder, start)}]
        folder.write_provenance(_sizes(run, start) | earlier | {"resumes": resumes})
    else:
        identity = {"id": uuid.uuid4().hex[:16], "experiment": experiment_hash(run)}
        data = {"fingerprints": run.fingerprints | checksums_of_inputs(run.config), "chat": run.dataset.chat}
        data |= {KIND: kind_of(run.config["objective"]), VALIDATES_ON: run.dataset.validates_on}
        data |= {"rows_version": ROWS_VERSION, "grading_version": run.objective.grading_version}
        folder.write_provenance(identity | data | vars(origin) | _sizes(run, start) | attempt | {"resumes": []})
        with writing(folder.tokenizer_path):
            folder.tokenizer_path.mkdir(exist_ok=True)
            run.tokenizer.save(folder.tokenizer_path)
        keep_companions(folder, companions)
    keep(run.config, folder.path, with_ancestors=run.objective.has_reference)
    write_copy(sources, copy_path(folder.path, checksums))
    folder.write_config(
        with_originals(run.config) | {"run": run.config["run"] | {"name": name, "dir": str(folder.path)}}
    )


def _sizes(run: Run, start: Start) -> dict[str, Any]:
    """A fork may change the FLOPs of a token, so its parent's are carried over as an offset."""
    import torch

    model, tokens = run.model, start.progress.tokens
    per_token = run.flops_per_token
    inherited = start.parent and RunFolder(start.parent.run_path).flops(tokens)
    embeddings = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    embeddings |= {model.get_parameter(name) for name in model.vocabulary_names()}
    parameters = {
        "total": run.blueprint.parameter_count,
        "trainable": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "non_embedding": run.blueprint.parameter_count - sum(weight.numel() for weight in embeddings),
    }
    offset = inherited - per_token * tokens if inherited else 0
    flops = {"per_token": per_token, "offset": offset}
    lengths = {"steps": run.steps, "seq_len": run.seq_len, "trained_length": model.trained_length}
    return {"parameters": parameters, "flops": flops} | lengths


def _rewinds(folder: RunFolder, start: Start) -> bool:
    """Whether steps that were logged will be trained again. A power cut may have lost their records."""
    logged = max((record["step"] for record in Records(folder.metrics_path)), default=0)
    if logged > start.last_logged_step:
        warn(f"Steps {start.last_logged_step + 1:,} to {logged:,} have no checkpoint, so they are trained again.")
    return logged > start.last_logged_step or not folder.result_path.exists()
