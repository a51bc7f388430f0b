"""Open a user's file, compressed or not, and explain what is wrong with one that cannot be read."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from lmexp.data.io.hub_file import HubFile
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
    ".npy": "tokens",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
CHUNK_CHARS = 2**18


def compression_of(file: str) -> str:
    suffix = PurePath(file).suffix.lower()
    return suffix if suffix in COMPRESSIONS else ""


def format_of(file: str) -> str | None:
    return FORMATS.get(PurePath(file.lower().removesuffix(compression_of(file))).suffix)


def is_plain_text(file: str) -> bool:
    """An unknown suffix counts as text."""
    return format_of(file) in ("text", None)


def size_of(file: str) -> int:
    return file.size if isinstance(file, HubFile) else Path(file).stat().st_size


@contextmanager
def open_bytes(file: str) -> Iterator[IO[bytes]]:
    """A file's contents, decompressed. A failed read, also in the caller's block, is explained."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context((file if isinstance(file, HubFile) else Path(file)).open("rb"))
            if compression_of(file):
                stream = stack.enter_context(_decompressed(stream, compression_of(file)))
            if not hasattr(stream, "peek"):
                stream = io.BufferedReader(stream)
            _check_start(file, stream.peek(512)[:512])
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        failure = RunError if "://" in file else UserError
        raise failure(f"Cannot read {without_credentials(file)}: {brief(error)}") from None


@contextmanager
def open_text(file: str, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    with open_bytes(file) as stream:
        start = stream.peek(512)[:512]  # type: ignore[attr-defined]
        if start.count(0) > len(start) / 8:
            raise UserError(f"{file}:1: this is UTF-16 or binary data, not UTF-8 text. Save it as UTF-8.")
        try:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", errors=errors)
        except UnicodeDecodeError:
            raise not_utf8(_first_undecodable(file)) from None


def not_utf8(where: str) -> UserError:
    return UserError(f"{where}: this is not UTF-8 text. Save the file with the encoding UTF-8.")


def _first_undecodable(file: str) -> str:
    """As `file:line`, which takes a second reading."""
    with open_bytes(file) as stream:
        text, line = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape"), 1
        while chunk := text.read(CHUNK_CHARS):
            fault = re.search("[\udc80-\udcff]", chunk)
            line += chunk.count("\n", 0, fault.start() if fault else None)
            if fault:
                break
    return f"{file}:{line}"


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
