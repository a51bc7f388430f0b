"""Notice that a file's contents have changed while a run reads it."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lmexp.errors import UserError

EDITED = "Put the original back to resume, or fork the run to go on with the new data."

PathOrDescriptor = str | Path | int


def stamp_of(file: PathOrDescriptor) -> tuple[int, int, int]:
    """What any write changes."""
    status = os.stat(file)  # noqa: PTH116 (this one takes a descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file(file: PathOrDescriptor) -> str:
    hasher, offset = xxhash.xxh3_128(), 0
    with open(file, "rb", closefd=not isinstance(file, int)) as stream:
        while block := os.pread(stream.fileno(), 2**20, offset):
            hasher.update(block)
            offset += len(block)
    return hasher.hexdigest()


class Watch:
    """Holds a file to its `digest`, which was taken after `stamp`. Only a new stamp costs a reading."""

    def __init__(self, file: str, stamp: tuple[int, int, int], digest: str, advice: str = EDITED) -> None:
        self.file, self.stamp, self.digest, self.advice = file, stamp, digest, advice

    def check(self, descriptor: int | None = None) -> None:
        """Call it after reading, and before using what was read."""
        file = self.file if descriptor is None else descriptor
        try:
            stamp = stamp_of(file)
            if stamp != self.stamp and (stamp[0] != self.stamp[0] or hash_file(file) != self.digest):
                raise self.changed()
        except OSError as error:
            raise UserError(f"Cannot read {self.file} any more: {error.strerror}. {self.advice}") from None
        self.stamp = stamp

    def changed(self) -> UserError:
        return UserError(f"{self.file} has changed since the run started. {self.advice}")


class FileArray:
    """An array on disk, read by slices. A memory map would end the process with SIGBUS if the file shrank."""

    def __init__(self, watch: Watch, dtype: Any, offset: int = 0) -> None:
        self.watch, self.dtype, self.offset = watch, np.dtype(dtype), offset
        self.descriptor = os.open(watch.file, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __len__(self) -> int:
        return (self.watch.stamp[0] - self.offset) // self.dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        values = np.empty(max(stop - start, 0), self.dtype)
        unread, offset = values.view(np.uint8), self.offset + start * self.dtype.itemsize
        while len(unread) and (count := os.preadv(self.descriptor, [unread.data], offset)):
            unread, offset = unread[count:], offset + count
        self.watch.check(self.descriptor)
        if len(unread):
            raise self.watch.changed()
        return values
