"""Turn what a user names (a file, folder, glob or hub data set) into files, and open them."""

import bz2
import glob
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from lmexp.errors import RunError, UserError

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "tokens",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")

Paths = str | list[str]


class Found(NamedTuple):
    files: list[str]  # local paths, or the hub's URLs for a stream
    skipped: list[str]  # files of a folder that have no known suffix
    has_splits: bool = False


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
    if not known:
        raise UserError(f"{key}: {folder} has no file ending in {', '.join(FORMATS)}. Name others by a glob.")
    return Found(known, [file for file in files if not format_of(file)])


def hub_files(name: str, key: str, split: str, subset: str | None, revision: str | None, download: bool) -> list[str]:
    """A split's Arrow files in the `datasets` cache or, without `download`, the URLs of its files."""
    import datasets

    with _explained(f"{key}: {name} is neither a local path nor a data set that loads from the hub"):
        if download:
            loaded = datasets.load_dataset(name, subset, revision=revision, keep_in_memory=False)
            return [entry["filename"] for entry in _pick(loaded, split).cache_files]
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        return [str(url) for url in _pick(builder.config.data_files, split)]


def _pick(splits: Any, split: str) -> Any:
    if split not in splits:
        raise UserError(f"The data set has no split {split!r}, only: {', '.join(map(str, splits))}.")
    return splits[split]


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on whatever the network, the disk or a parser raised
        raise UserError(f"{what}: {brief(error)}") from None


def compression_of(file: str) -> str:
    suffix = PurePath(file).suffix.lower()
    return suffix if suffix in COMPRESSIONS else ""


def format_of(file: str) -> str | None:
    return FORMATS.get(PurePath(file.lower().removesuffix(compression_of(file))).suffix)


@contextmanager
def open_bytes(file: str) -> Iterator[IO[bytes]]:
    """A file's contents, decompressed. A failed read, also in the caller's block, is explained."""
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(_open_raw(file))
            if compression_of(file):
                stream = stack.enter_context(_decompressed(stream, compression_of(file)))
            if not hasattr(stream, "peek"):
                stream = io.BufferedReader(stream)
            _check_start(file, stream.peek(512)[:512])
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        failure = RunError if "://" in file else UserError
        raise failure(f"{without_credentials(file)} cannot be read: {brief(error)}") from None


def _open_raw(file: str) -> Any:
    if "://" not in file:
        return Path(file).open("rb")
    from datasets.utils.file_utils import xopen  # it retries when a connection drops

    return xopen(file, "rb", compression=None)


def _decompressed(stream: IO[bytes], compression: str) -> Any:
    if compression == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(stream, "zstd")
    return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[compression].open(stream)


def _check_start(file: str, start: bytes) -> None:
    """Refuse what a failed download leaves behind."""
    if format_of(file) and re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", start, re.IGNORECASE):
        raise UserError(f"{file}:1: this is an HTML page, not data. Download the raw file again.")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{file}:1: this is a Git LFS pointer, not data. Fetch it with `git lfs pull`.")


def without_credentials(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return re.sub(r"(://[^\s?#]*)[?#]\S*", r"\1", re.sub(r"://[^\s/]*@", "://", text))


def brief(error: BaseException) -> str:
    """The first line of a library's error, fit to show."""
    return without_credentials(str(error).strip().partition("\n")[0] or type(error).__name__)[:300]
