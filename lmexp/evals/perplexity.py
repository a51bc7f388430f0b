"""Perplexity on a text, through a sliding window."""

from collections.abc import Iterator

import numpy as np
from pydantic import PositiveInt

from lmexp.contracts import Metrics, Scorer, Tokenizer
from lmexp.data.io.files import is_plain_text
from lmexp.data.io.finding import find_files
from lmexp.data.io.readers import file_records, read_text
from lmexp.errors import UserError
from lmexp.evals.loss import perplexity_of
from lmexp.evals.windows import Windows, choose_window, encode

WIKITEXT, WIKITEXT_2 = "Salesforce/wikitext", "wikitext-2-raw-v1"
KEY = "eval.perplexity"


class Perplexity:
    """Scores each token after the first once. Files and records are joined by a blank line into one text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context_length: int | None,
        seq_len: int,
        path: str | None = None,
        subset: str | None = None,
        split: str = "test",
        column: str = "text",
        window: PositiveInt | None = None,
        stride: PositiveInt | None = None,
        limit: PositiveInt | None = None,
    ) -> None:
        window = choose_window(window, context_length, seq_len, KEY)
        stride = stride or window
        if stride > window:
            raise UserError(f"{KEY}.stride={stride} would skip tokens: set it to the window, {window}, or less.")
        if path is None:
            path, subset = WIKITEXT, subset or WIKITEXT_2

        files = find_files(path, f"{KEY}.path", split=split, subset=subset).files
        text = "\n\n".join(text for file in files for text in _texts(file, column))
        (ids,) = encode(tokenizer, [text], where=path)
        if tokenizer.start_id is not None:
            ids = np.insert(ids, 0, tokenizer.start_id)
        if len(ids) < 2 or text.isspace():
            raise UserError(f"{path} holds no text to score: set {KEY}.path to a file that does.")
        self.rows = Windows(ids if limit is None else ids[: window + 1 + (limit - 1) * stride], window, stride)

    def __call__(self, score: Scorer) -> Metrics:
        tokens = len(self.rows.ids) - 1
        value = perplexity_of(score(self.rows).sum() / tokens)
        return {"perplexity/value": value, "perplexity/tokens": tokens, "perplexity/window": self.rows.window}


def _texts(file: str, column: str) -> Iterator[str]:
    if is_plain_text(file):
        yield read_text(file)
        return
    for record in file_records(file):
        text = record.require(column, fix=f"Set {KEY}.column.")
        if not isinstance(text, str):
            raise record.error(f"{column} must be text, not {text!r:.40}.")
        yield text
