"""A run keeps the companion files of the weights that it started from, so that its export needs no original."""

from pathlib import Path

from lmexp.config import Config
from lmexp.console import warn
from lmexp.contracts import Tokenizer
from lmexp.data import HuggingFace
from lmexp.errors import UserError
from lmexp.run.parts import Run
from lmexp.store import RunFolder, is_run
from lmexp.store.files import writing

FOLDER = "source"


def keep_companions(run: Run, folder: RunFolder) -> None:
    for name, content in _find(run, run.config, ()).items():
        with writing(folder.path / FOLDER):
            (folder.path / FOLDER).mkdir(exist_ok=True)
            (folder.path / FOLDER / name).write_bytes(content)


def companions_of(run: Run, folder: RunFolder, children: tuple[str, ...] = ()) -> dict[str, bytes]:
    if (folder.path / FOLDER).is_dir():
        return {path.name: path.read_bytes() for path in (folder.path / FOLDER).iterdir() if path.is_file()}
    return _find(run, folder.config, children)  # it started from drawn weights, or is of the first release


def _find(run: Run, config: Config, children: tuple[str, ...]) -> dict[str, bytes]:
    from lmexp.models.hub.companions import read_companions
    from lmexp.models.hub.repository import Repository

    start = config["fork_from"] or config["init_from"] or ""
    parent = Path(start).parent.parent if Path(start).match("checkpoints/step_*") else Path(start)
    if start and is_run(parent) and start not in children:  # a run may have been moved to where its parent was
        return companions_of(run, RunFolder(parent), (*children, start))
    from_checkpoint = config["fork_from"] or parent != Path(start)
    is_adapter = Path(start, "adapter_config.json").exists()
    source = (start, None) if start and not (from_checkpoint or is_adapter) else run.model.pretrained_from
    try:
        return read_companions(Repository(*source), _same_tokenizer(run.tokenizer, *source)) if source else {}
    except UserError as error:
        warn(f"Exports will lack the generation config and the other files that came with the weights: {error}")
        return {}


def _same_tokenizer(ours: Tokenizer, name: str, revision: str | None) -> bool:
    try:
        theirs = HuggingFace(name, revision)
    except UserError:  # it comes without one, so the user has named it
        return True
    shared = range(min(theirs.vocab_size, ours.vocab_size))
    return theirs.decode(shared) == ours.decode(shared)
