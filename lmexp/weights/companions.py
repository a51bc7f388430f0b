"""A run keeps the companion files of the weights that it started from, so that its export needs no original."""

from pathlib import Path
from typing import Any

from lmexp.config import Config
from lmexp.config.keys import start_of
from lmexp.contracts import Tokenizer
from lmexp.data import HuggingFace
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError
from lmexp.store import RunFolder, is_run
from lmexp.store.files import writing
from lmexp.store.kept import home_of

FOLDER = "source"

Pretrained = tuple[str, str | None]  # a folder or hub name, and a revision


def keep_companions(folder: RunFolder, companions: dict[str, bytes]) -> None:
    for name, content in companions.items():
        with writing(folder.path / FOLDER):
            (folder.path / FOLDER).mkdir(exist_ok=True)
            (folder.path / FOLDER / name).write_bytes(content)


def companions_of(
    folder: RunFolder, tokenizer: Tokenizer, pretrained: Pretrained | None, children: tuple[str, ...] = ()
) -> dict[str, bytes]:
    if (folder.path / FOLDER).is_dir():
        return {path.name: path.read_bytes() for path in (folder.path / FOLDER).iterdir() if path.is_file()}
    try:  # it was drawn, or is of the first release
        return find_companions(folder.config, tokenizer, pretrained, children)
    except UserError as error:
        raise UserError(
            f"{error}\nOr make the folder {folder.path / FOLDER}, and put their generation_config.json there. If that "
            "folder stays empty, only the tokenizer's own tokens will end a reply."
        ) from None


def find_companions(
    config: Config, tokenizer: Tokenizer, pretrained: Pretrained | None, children: tuple[str, ...] = ()
) -> dict[str, bytes]:
    from lmexp.adapters.peft_format import peft_config
    from lmexp.models.hub.companions import read_companions
    from lmexp.models.hub.repository import Repository

    start = start_of(config)
    parent = home_of(Path(start))
    if start and is_run(parent) and start not in children:  # a run may have been moved to where its parent was
        return companions_of(RunFolder(parent), tokenizer, pretrained, (*children, start))
    is_model = start and not (config["fork_from"] or parent != Path(start) or peft_config(start))
    source = (start, None) if is_model else pretrained
    try:
        return read_companions(Repository(*source), _same_tokenizer(tokenizer, *source)) if source else {}
    except UserError as error:
        raise UserError(
            f"{error}\nAn export needs the stop tokens and other settings that came with the weights of "
            f"{source and source[0]}. Mend those files, or put them back."
        ) from None


def with_stop_tokens(tokenizer: Tokenizer, config: Config, saved_tokenizer: Path | None = None) -> Tokenizer:
    """It then also stops where the generation config of the pretrained weights says to."""
    source = _stop_source(config, saved_tokenizer)
    if not (source and isinstance(tokenizer, Vocabulary)):
        return tokenizer
    from lmexp.models.hub.companions import GENERATION_CONFIG
    from lmexp.models.hub.repository import Repository, read_json

    try:
        file = Repository(*source).find(GENERATION_CONFIG) or Repository(*source).find("config.json")
    except UserError:  # whatever needs its weights says so
        return tokenizer
    named = read_json(file).get("eos_token_id") if file else None
    further: list[Any] = [
        each for each in (named if isinstance(named, list) else [named]) if each not in (None, tokenizer.separator_id)
    ]
    if not all(isinstance(each, int) for each in further):
        raise UserError(f"{file}: eos_token_id must be a token's id or a list of ids, not {named!r:.60}.")
    is_ours = source[0] == config["tokenizer"].get("name") or is_run(Path(source[0]).parent)
    if further and (is_ours or _same_tokenizer(tokenizer, *source)):
        return tokenizer.stopping_at(further)
    return tokenizer


def _stop_source(config: Config, saved_tokenizer: Path | None) -> tuple[str, str | None] | None:
    """The folder or hub model that has the generation config."""
    start, model = start_of(config), config["model"]
    for run in (saved_tokenizer and saved_tokenizer.parent, start and Path(start).parent.parent):
        if run and is_run(run) and (run / FOLDER).is_dir():
            return str(run / FOLDER), None
    if start and not saved_tokenizer and (Path(start, "config.json").is_file() or not Path(start).exists()):
        from lmexp.adapters.peft_format import peft_config

        if not peft_config(start):  # an adapter on the hub has its base's
            return start, None
    return (model["name"], model.get("revision")) if model.get("pretrained") and model.get("name") else None


def _same_tokenizer(ours: Tokenizer, name: str, revision: str | None) -> bool:
    try:
        theirs = HuggingFace(name, revision)
    except UserError:  # it comes without one, so the user has named it
        return True
    shared = range(min(theirs.vocab_size, ours.vocab_size))
    return theirs.decode(shared) == ours.decode(shared)
