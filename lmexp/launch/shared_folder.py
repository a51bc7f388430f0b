"""Make sure that this node sees the run's folder as the first node left it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from lmexp.errors import UserError
from lmexp.store.lock import writer_of

PATIENCE_SECONDS = 70  # NFS trusts what it knows of a directory for up to 60


def await_folder(folder: Path, writer: str) -> None:
    """NFS remembers that a name was missing until it sees the directory change, and opening one makes it look."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with suppress(OSError):
            for directory in (*reversed(folder.parents), folder, folder / "tokenizer", folder / "checkpoints"):
                with suppress(OSError):
                    os.scandir(directory).close()
            if writer_of(folder) == writer:
                return
        if time.monotonic() > deadline:
            raise UserError(
                f"This node does not see what the first one wrote to {folder}: "
                "set run.dir to a folder that all nodes share, at the same path."
            )
        time.sleep(0.5)
