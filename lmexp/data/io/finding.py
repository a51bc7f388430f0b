"""Turn what a user names (a file, folder, glob or hub data set) into files."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.data.io.files import FORMATS, brief, format_of, without_credentials
from lmexp.data.io.hub import downloaded_splits, streamed_splits
from lmexp.errors import RunError, UserError

Paths = str | list[str]


class Found(NamedTuple):
    files: list[str]  # local paths, or the hub's URLs for a stream
    skipped: list[str]  # files of a folder that have no known suffix
    has_splits: bool = False  # whether another `split` would give other files


def find_files(
    path: str | Path | Sequence[str],
    key: str,
    *,
    split: str = "train",
    subset: str | None = None,
    revision: str | None = None,
    download: bool = True,
) -> Found:
    """The files that the config's `key` names, in order. A literal path wins over a glob."""
    if not isinstance(path, str | Path):
        each = [find_files(one, key, split=split, subset=subset, revision=revision, download=download) for one in path]
        if not each:
            raise UserError(f"{key} is an empty list: name a file.")
        files = dict.fromkeys(file for found in each for file in found.files)
        skipped = [file for found in each for file in found.skipped]
        return Found(list(files), skipped, all(found.has_splits for found in each))
    name, local = str(path), Path(path).expanduser()
    if "://" in name:
        raise UserError(f"{key} is a URL ({without_credentials(name)}): download it and give the file's path.")
    if name and local.is_dir():
        return _in_folder(local, key, split)
    if local.is_file():
        return Found([str(local)], [])
    if matches := sorted(filter(_is_file, glob.glob(_pattern(local), recursive=True))):  # noqa: PTH207
        return Found(matches, [])
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not format_of(name) and not local.parent.is_dir():
        return Found(hub_files(name, key, split, subset, revision, download), [], has_splits=True)
    raise UserError(f"{key}: there is no file at {name}. Give a file, a folder, a glob or a hub name.")


def _is_file(name: str) -> bool:
    return Path(name).is_file()


def _pattern(path: Path) -> str:
    """As a glob, in which the folders that exist stand for themselves even if their names hold brackets."""
    base = next((parent for parent in path.parents if parent.is_dir()), Path())
    return str(Path(glob.escape(str(base)), path.relative_to(base)))


def _in_folder(folder: Path, key: str, split: str) -> Found:
    has_splits = (folder / "dataset_dict.json").exists()
    if has_splits or all((folder / name).exists() for name in ("state.json", "dataset_info.json")):
        import datasets

        with _explained(f"{key}: {folder} does not load as a saved data set"):
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
            files = [entry["filename"] for entry in (_pick(saved, split) if has_splits else saved).cache_files]
        return Found(files, [], has_splits)
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 (this one leaves out hidden files)
    files = sorted(filter(_is_file, (str(folder / name) for name in names)))
    known = [file for file in files if format_of(file)]
    known = [file for file in known if not file.lower().endswith(".npy")] or known  # beside others, often an index
    if not known:
        raise UserError(f"{key}: {folder} has no file ending in {', '.join(FORMATS)}. Name others by a glob.")
    return Found(known, sorted(set(files) - set(known)))


def hub_files(name: str, key: str, split: str, subset: str | None, revision: str | None, download: bool) -> list[str]:
    """A split's Arrow files in the `datasets` cache or, without `download`, the URLs of its files."""
    with _explained(f"{key}: {name} is neither a local path nor a data set that loads from the hub"):
        return _pick((downloaded_splits if download else streamed_splits)(name, subset, revision), split)


def _pick(splits: Any, split: str) -> Any:
    if split not in splits:
        raise UserError(f"The data set has no split {split!r}, only: {', '.join(map(str, splits))}.")
    return splits[split]


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:  # `datasets` passes on whatever the network, the disk or a parser raised
        raise UserError(f"{what}: {brief(error)}") from None
