"""Continue any prompts under any layout, for the evals that ask for it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lmexp.contracts import Generator, Metrics, Prompt, Sampling, Scorer, Strategy, Tokenizer
from lmexp.data.prompts import PromptEncoder
from lmexp.errors import UserError
from lmexp.ranks import from_all_ranks

PROMPTS_PER_ROUND = 256  # for each rank. A run can stop only between rounds


def generator(strategy: Strategy, tokenizer: Tokenizer, between_rounds: Callable[[], None]) -> Generator:
    """Deal prompts to the ranks and collect their replies."""
    from lmexp.models.generate import seeds_for

    (first, ranks), encode = strategy.share, PromptEncoder(tokenizer)

    def generate(prompts: Sequence[Prompt], **options: Any) -> list[str]:
        if isinstance(prompts, str):
            raise UserError("An eval's generate takes a list of prompts, and was given one text.")
        ids, sampling, texts = list(map(encode, prompts)), Sampling(**options), dict[int, str]()
        seeds, order = seeds_for(ids, sampling), sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        for start in range(0, len(ids), PROMPTS_PER_ROUND * ranks):
            between_rounds()
            mine = order[start : start + PROMPTS_PER_ROUND * ranks][first::ranks]
            replies = strategy.generate(
                tokenizer, [ids[each] for each in mine], [seeds[each] for each in mine], sampling
            )
            for part in from_all_ranks({index: reply.text for index, reply in zip(mine, replies, strict=True)}):
                texts |= part
        return [texts[index] for index in range(len(ids))]

    return generate


def run_eval(evaluate: Callable[..., Metrics], score: Scorer, generate: Generator) -> Metrics:
    asks = "generate" in inspect.signature(evaluate).parameters
    return evaluate(score, generate=generate) if asks else evaluate(score)
