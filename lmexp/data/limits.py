"""Sizes beyond which a setting or a file cannot be meant. The manual lists them."""

from typing import Annotated

from pydantic import Field

SeqLen = Annotated[int, Field(gt=0, le=2**22)]
Shards = Annotated[int, Field(gt=0, le=2**16)]
Documents = Annotated[int, Field(gt=0, le=10**7)]
BadRowLimit = Annotated[int, Field(ge=0, le=10**6)]
Weight = Annotated[float, Field(ge=0, le=10**15)]  # a source's count of tokens may serve
Step = Annotated[int, Field(gt=0, le=10**12)]

MAX_RECORD_CHARS = 64 * 2**20
MAX_JSON_DEPTH = 100
MAX_BATCH_BYTES = 2 * 2**30  # of a compressed batch in an Arrow file, which is expanded whole
MAX_UNPACKED_BYTES = 2**30  # of a table inside a .gz or the like. Any table may expand to this much
MAX_EXPANSION = 1000  # of a table that expands to more
