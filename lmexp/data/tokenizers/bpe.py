"""`tokenizer=bpe`: a byte-level BPE, trained on a sample of a source's training text."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeGuard

import numpy as np
from pydantic import Field
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from lmexp.contracts import derive_seed
from lmexp.data.cache import cached
from lmexp.data.chat.template import any_of
from lmexp.data.tokenizers.encoding import CONTEXT_CHARS, PIECE_OVERHEAD_CHARS, ProgressBar
from lmexp.data.tokenizers.vocabulary import SEPARATOR, Vocabulary
from lmexp.errors import UserError

SPECIAL_TOKENS = (SEPARATOR, "<|im_start|>", "<|im_end|>")
# GPT-4's, except that marks belong to words, or Hindi and Thai would be split at most vowels.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PASSAGE = re.compile(r".{1,4096}(?:\Z|(?<=\S)(?= ))|.{4096}", re.DOTALL)  # it ends with a word if it can

Size = Annotated[int, Field(ge=256 + len(SPECIAL_TOKENS), le=2**20)]
Sample = tuple[Any, Iterable[str]]  # a JSON value that changes with the texts, and texts that are read only on demand


class Bpe(Vocabulary):
    """It has `size` tokens, and can encode once `trained_on` has given it merges."""

    kind = "bpe"
    is_trained = True  # as one that was saved is

    def __init__(self, size: Size = 8192, sample_chars: Annotated[int, Field(ge=10**4)] = 10**8) -> None:
        super().__init__(_pipeline([], size), {"eos_token": SEPARATOR})
        self.vocab_size, self.sample_chars, self.is_trained = size, sample_chars, False

    @property
    def size(self) -> int:
        """Without the tokens that another chat template has added."""
        return self.backend.get_vocab_size(with_added_tokens=False) + len(SPECIAL_TOKENS)

    def trained_on(self, source: object) -> Self:
        key, texts = sample_of(source, self.sample_chars)

        def build(_: Path) -> dict[str, str]:
            return {"pipeline": _pipeline(spread(texts, self.sample_chars), self.vocab_size)}

        entry = cached((self.kind, SPLIT, self.vocab_size, self.sample_chars, key), build)
        trained = self.restore(entry.summary["pipeline"], self.named_tokens)
        if trained.size < self.vocab_size:
            raise UserError(
                f"The training text has only enough for {trained.size:,} tokens, and tokenizer.size is "
                f"{self.vocab_size:,}. Set tokenizer.size={trained.size} or less, or give it more text."
            )
        return trained

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not self.is_trained:
            raise UserError("This BPE is not trained. For trained weights, leave tokenizer=auto to take their own.")
        return super().encode(texts)


def is_own_bpe(tokenizer: object) -> TypeGuard[Vocabulary]:
    """Known by its split, which it keeps when `tokenizer=hf` loads it from an export."""
    splitter: Any = tokenizer.backend.pre_tokenizer if isinstance(tokenizer, Vocabulary) else None
    return splitter is not None and json.dumps(SPLIT).encode() in splitter.__getstate__()


def sample_of(source: object, chars: int) -> Sample:
    if not hasattr(source, "training_text"):
        raise UserError(
            f"tokenizer=bpe trains on text, and {type(source).__name__} has no method training_text(chars) to give "
            "it. For token ids, name the tokenizer that made them: tokenizer=hf tokenizer.name=FOLDER."
        )
    return source.training_text(chars)


def passages(texts: Iterable[str]) -> Iterator[str]:
    return (found[0] for text in texts for found in PASSAGE.finditer(text))


def spread(texts: Iterable[str], chars: int) -> Iterator[str]:
    """Passages from all over the texts. They are drawn by their numbers, and no more than `chars` are ever held."""
    kept: list[tuple[int, str]] = []
    with ProgressBar("B", title="Sampling") as progress:
        for number, passage in enumerate(passages(texts)):
            heapq.heappush(kept, (derive_seed(number), passage))
            chars -= len(passage) + PIECE_OVERHEAD_CHARS
            while chars < 0:
                chars += len(heapq.heappop(kept)[1]) + PIECE_OVERHEAD_CHARS
            progress.update(len(passage))
    yield from (passage for _, passage in kept)


def _pipeline(texts: Iterable[str], size: int) -> str:
    backend = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(SPECIAL_TOKENS),
        initial_alphabet=as_bytes.alphabet(),
        max_token_length=CONTEXT_CHARS // 2,  # or a long document might have no place to cut between tokens
        show_progress=False,
    )
    # A list, since the library would hide an error in reading. A spelled special token deserves no merges.
    backend.train_from_iterator([part for text in texts for part in re.split(any_of(SPECIAL_TOKENS), text)], trainer)
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return backend.to_str()
