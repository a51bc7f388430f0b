"""Keep a long document in a temporary file, since each of a stream's readers may be holding one."""

import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from lmexp.data.io.files import CHUNK_CHARS
from lmexp.errors import RunError

LONG_CHARS = 2**22


class LongText:
    """It has the length of its text, and yields that in chunks."""

    def __init__(self, chunks: Iterable[str]) -> None:
        self.file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.chars, self.blank = 0, True
        for chunk in chunks:
            self.chars += len(chunk)
            self.blank = self.blank and not chunk.strip()
            try:
                self.file.write(chunk)
                self.file.flush()
            except OSError as error:
                raise RunError(
                    f"Cannot keep a long document in {tempfile.gettempdir()}: {error}. Set TMPDIR."
                ) from None

    def __len__(self) -> int:
        return self.chars

    def __iter__(self) -> Iterator[str]:
        self.file.seek(0)
        return iter(lambda: self.file.read(CHUNK_CHARS), "")


HeldText = str | LongText


def held(chunks: Iterable[str]) -> HeldText:
    """The chunks as one text, or nothing if it is blank."""
    chunks, start, chars = iter(chunks), [], 0
    for chunk in chunks:
        start.append(chunk)
        if (chars := chars + len(chunk)) > LONG_CHARS:
            long = LongText(
                each[at : at + CHUNK_CHARS]
                for each in itertools.chain(start, chunks)
                for at in range(0, len(each), CHUNK_CHARS)
            )
            return "" if long.blank else long
    text = "".join(start)
    return "" if text.isspace() else text


def chunks_of(text: HeldText) -> Iterable[str]:
    return [text] if isinstance(text, str) else text
