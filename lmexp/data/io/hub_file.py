"""Read a file on the hub by ranges. Unlike huggingface_hub's file system, this makes no call to the hub's API."""

import io
from typing import IO, Any, Literal, Self

from lmexp.data.io.hub_retries import Busy, busy_response, patiently

BLOCK_BYTES = 5 * 2**20


class HubFile(str):
    """`hf://datasets/NAME@COMMIT/PATH`, which also knows its size."""

    size: int

    def __new__(cls, url: str, size: int = 0) -> Self:
        file = super().__new__(cls, url)
        file.size = size
        return file

    def parts(self) -> tuple[str, str, str]:
        """The data set's name, the commit and the path."""
        name, _, rest = self.removeprefix("hf://datasets/").partition("@")
        commit, _, path = rest.partition("/")
        return name, commit, path

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self), BLOCK_BYTES)


class _Ranges(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self.file, self.offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.offset = offset + (0, self.offset, self.file.size)[whence]
        return self.offset

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.file.size - self.offset))
        if count:
            buffer[:count] = patiently(self.file, lambda: self._fetch(self.offset, count))
            self.offset += count
        return count

    def _fetch(self, start: int, count: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        name, commit, path = self.file.parts()
        response = get_session().get(
            hf_hub_url(name, path, repo_type="dataset", revision=commit),
            headers=build_hf_headers() | {"range": f"bytes={start}-{start + count - 1}", "accept-encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        )
        if busy := busy_response(response):
            raise busy
        if not response.is_success:
            raise OSError(f"the hub answered HTTP {response.status_code}")
        # A mirror may ignore the range, and send the whole file.
        content = response.content if response.status_code == 206 else response.content[start : start + count]
        if len(content) != count:
            raise Busy("an incomplete answer")
        return content
