"""Continue many prompts at once. A reply depends on its prompt and seed, and not on its batch or the layout."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.console import warn
from lmexp.contracts import Reply, Sampling, Tokenizer, derive_seed
from lmexp.errors import RunError, UserError
from lmexp.models.base import LanguageModel
from lmexp.models.batching import Budget, budget_now, rows_at_once
from lmexp.models.cache import Cache, to_device
from lmexp.models.context import Context
from lmexp.models.decoder import Decoder
from lmexp.models.kernels import graphs
from lmexp.models.kernels.prepacked import with_matrices_prepacked
from lmexp.models.layers import hooks_of
from lmexp.models.logits import Logits
from lmexp.models.mixing import Mixing, while_generating
from lmexp.models.reports import Reports
from lmexp.models.sampling import NOT_FINITE, choose_tokens

REFILL_SHARE = 0.25  # of a batch's rows end before others take their places, since each refill costs a pass
UNLIMITED = 2**62


class Runner:
    """Runs a model in one process. A layout's subclass runs it over the ranks."""

    in_lockstep = False  # whether every rank must make as many passes as the others
    is_alone = True  # whether a pass involves no other rank

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        self.model, self.device = model, device

    def logits(self, input_ids: Tensor, positions: Tensor | None, cache: Cache | None, at: Any) -> Tensor | None:
        """Of one token of each row. None on a rank that does not hold the head."""
        return logits_at(at, self.model.chunked_logits(input_ids, Context(input_ids, positions, cache=cache)))

    def mixing(self, length: int) -> Mixing:
        """Whether the model may be given only each new token, up to this length."""
        model, is_watched = self.model, any(map(hooks_of, self.model.modules()))
        if isinstance(model, Decoder) and model.kv_cache_length and (is_watched or not model.computes_as_configured):
            return while_generating(model, max(length, 2), self.device)
        return Mixing()

    def budget(self) -> Budget | None:
        """The same on all the ranks that share the rows."""
        return budget_now(self.model, self.device)

    def share(self, logits: Tensor | None, length: int) -> Tensor:
        """In host memory, on all the ranks that share the rows."""
        assert logits is not None
        return logits.float().cpu()

    def agree(self, tokens: list[int]) -> list[int]:
        """Those of the rank that chose them, on all that share the rows."""
        return tokens

    def on_any_rank(self, holds: bool) -> bool:
        return holds


def logits_at(at: Any, logits: Logits) -> Tensor:
    return logits.head(logits.features[at])


@dataclass
class _Row:
    prompt: list[int]
    seed: int
    seen: list[int]  # the part of prompt and reply that the model is shown
    ids: list[int] = field(default_factory=list)
    stopped: bool = False
    columns: int = 0  # at the cache's end, among which its tokens are


def generate_text(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = 50,
    seed: int = 0,
    top_p: float = 1.0,
    stop: Sequence[str] = (),
) -> str:
    """The text after the prompt, up to a stop token or string. A temperature of 0 takes the likeliest token."""
    options = Sampling(max_tokens, temperature, top_k, top_p, stop, seed)
    return generate_texts(model, tokenizer, [prompt_ids], **vars(options))[0]


def generate_texts(
    model: LanguageModel, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]], **options: object
) -> list[str]:
    """The same for many prompts, in batches."""
    sampling, was_training = Sampling(**options), model.training  # type: ignore[arg-type]
    prompts = [prompt if len(prompt) else [opening_id(tokenizer)] for prompt in prompts]
    if not sampling.window:
        check_lengths(model, prompts)
    try:
        runner = Runner(model.eval(), next(model.parameters()).device)
        return [reply.text for reply in generate(runner, tokenizer, prompts, seeds_for(prompts, sampling), sampling)]
    finally:
        model.train(was_training)


def seeds_for(prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[int]:
    """Wherever a prompt stands it gets the same reply, and if it is repeated, a new one each time."""
    seeds, repeats = [], Counter[tuple[int, ...]]()
    for ids in (tuple(map(int, prompt)) for prompt in prompts):
        seeds.append(derive_seed(sampling.seed, ids, repeats[ids]))
        repeats[ids] += 1
    return seeds


@torch.no_grad()
def generate(
    runner: Runner,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    watch: Callable[[str], None] | None = None,
) -> list[Reply]:
    """After each token but the last, `watch` gets the reply's text so far, which may end in part of a character."""
    window = sampling.window or window_of(runner.model)
    ids = [[int(token) for token in prompt] or [opening_id(tokenizer)] for prompt in prompts]
    rows = [_Row(prompt, seed, prompt[-window:]) for prompt, seed in zip(ids, seeds, strict=True)]
    longest = max((len(row.seen) for row in rows), default=1) + sampling.max_tokens
    if not (runner.model.causal or runner.model.sampler):
        raise UserError("With model.causal=false only the objective knows how to generate: give it a method sample.")
    mixing = runner.mixing(length := min(longest, window))
    caches = not runner.on_any_rank(bool(mixing.why_not) or length > runner.model.kv_cache_length)  # prompts differ
    for row in rows if runner.model.sampler and sampling.max_tokens else []:
        _sample_by_objective(runner, row, tokenizer, sampling)
    shares_prefix = runner.model.shares_prefixes and not mixing.looks_back
    refills = not caches or (isinstance(runner.model, Decoder) and not mixing.has_state)  # others' caches do not join
    replayer = graphs.Replayer() if refills and _may_replay(runner) else None
    batch = _Batch(runner, tokenizer, sampling, window, caches, shares_prefix, runner.budget(), replayer, [])
    waiting = rows if sampling.max_tokens and not runner.model.sampler else []
    prepacks = runner.is_alone and not graphs.captures(runner.device)
    with _decoding(), with_matrices_prepacked(runner.model) if prepacks else nullcontext():
        _continue(batch, waiting, refills, lambda row: watch(_text_of(row, tokenizer)) if watch else None)
        while runner.in_lockstep and runner.on_any_rank(False):
            replace(batch, rows=[_Row([0], 0, [0])], cache=None).next_logits()
    if runner.on_any_rank(any(NOT_FINITE in row.ids[-1:] for row in rows)):
        raise RunError("The model's logits are not finite: its weights have diverged.")
    return [Reply(row.ids, _before(sampling.stop, _text_of(row, tokenizer)), row.stopped) for row in rows]


def _may_replay(runner: Runner) -> bool:
    """A replay calls no hook. Those that collect the parts' values have nothing to do here."""
    owners = (getattr(hook, "__self__", None) for layer in runner.model.modules() for hook in hooks_of(layer))
    return graphs.captures(runner.device) and runner.is_alone and all(isinstance(each, Reports) for each in owners)


@contextmanager
def _decoding() -> Iterator[None]:
    """cuDNN's attention would spend tens of milliseconds on a plan for each new number of keys."""
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(
            "Out of memory while generating. Use precision=bf16, or shorter prompts or replies. In a run or an eval, "
            "a lower hw.memory_gb makes the batches smaller."
        ) from None
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)


def length_made_for(model: LanguageModel) -> int:
    return model.context_length or model.trained_length or UNLIMITED


def window_of(model: LanguageModel) -> int:
    """How far back generation looks. An answer to a prompt without its start would answer another question."""
    return (model.context_length or UNLIMITED) if model.answers_prompts else length_made_for(model)


def check_lengths(model: LanguageModel, prompts: Sequence[Sequence[int]]) -> None:
    limit = length_made_for(model)
    if not (long := [number for number, prompt in enumerate(prompts, 1) if len(prompt) > limit]):
        return
    which = f"Prompt {long[0]}" if len(prompts) > 1 else "The prompt"
    text = f"{which} has {len(prompts[long[0] - 1]):,} tokens, but the model was made for {limit:,}."
    text += f" In all, {len(long):,} prompts are too long." * (len(long) > 1)
    if not model.answers_prompts:
        warn(f"{text} The model continues from the last {limit:,}.")
    elif model.context_length:
        raise UserError(f"{text} Shorten or remove what is over the limit.")
    else:
        warn(f"{text} The model sees every token, but may reply worse.")


def _sample_by_objective(runner: Runner, row: _Row, tokenizer: Tokenizer, sampling: Sampling) -> None:
    """Every rank that shares the row runs the sampler, on the same logits and draws."""

    def logits_of(ids: Sequence[int] | Tensor) -> Tensor:
        if runner.in_lockstep:
            runner.on_any_rank(True)
        inputs = torch.as_tensor(ids).to(runner.device)[None]
        positions = torch.arange(inputs.size(1), device=runner.device)[None]
        return runner.share(runner.logits(inputs, positions, None, 0), inputs.size(1))[:, : tokenizer.vocab_size]

    assert runner.model.sampler
    ids = [int(each) for each in runner.model.sampler(logits_of, row.seen, sampling, np.random.default_rng(row.seed))]
    ends = [place + 1 for place, token in enumerate(ids) if token in tokenizer.stop_ids]
    row.ids, row.stopped = ids[: min(ends, default=len(ids))], bool(ends)


def opening_id(tokenizer: Tokenizer) -> int:
    for token in (tokenizer.start_id, tokenizer.separator_id):
        if token is not None:
            return token
    raise UserError("This tokenizer has no token to start from: give a prompt that is not empty.")


def _continue(batch: "_Batch", rows: list[_Row], refills: bool, watch: Callable[[_Row], None]) -> None:
    """Longest first: neighbours need little padding, and a lack of memory shows at once."""
    waiting = deque(sorted(rows, key=lambda row: -len(row.seen)))
    while waiting or batch.rows:
        height = batch.height_with(waiting[0]) if waiting and (refills or not batch.rows) else 0
        if (free := height - len(batch.rows)) > height * REFILL_SHARE:
            batch.admit([waiting.popleft() for _ in range(min(free, len(waiting)))])
        else:
            batch.advance()
        if batch.rows:
            watch(batch.rows[0])


@dataclass
class _Batch:
    runner: Runner
    tokenizer: Tokenizer
    sampling: Sampling
    window: int
    caches: bool
    shares_prefix: bool
    budget: Budget | None
    replayer: graphs.Replayer | None
    rows: list[_Row]  # that have not ended
    cache: Cache | None = None

    def height_with(self, row: _Row) -> int:
        """How many rows there may be, if this is the longest to join."""
        prompt = max(len(each.prompt) for each in (*self.rows, row))
        length = min(prompt + self.sampling.max_tokens, self.window)
        in_one_pass = prompt if prompt + self.sampling.max_tokens <= self.window else length  # after a slide, all
        return rows_at_once(self.budget, self.runner.device.type, self.caches, in_one_pass, length)

    def admit(self, rows: list[_Row]) -> None:
        """They get their first tokens in a pass of their own, and then join the others."""
        new = replace(self, rows=rows, cache=None)
        new.advance()
        if not self.rows:
            self.cache = new.cache
        elif new.rows and self.cache and new.cache:
            self.cache.join(new.cache, max(row.columns for row in self.rows + new.rows))
        elif new.rows:
            self.cache = None
        self.rows += new.rows

    def advance(self) -> None:
        tokenizer, sampling, window = self.tokenizer, self.sampling, self.window
        if self.runner.in_lockstep:
            self.runner.on_any_rank(True)
        logits, tokens = self.next_logits(), [0] * len(self.rows)
        if logits is not None:  # a padded embedding has rows that are no token
            uniforms = [(derive_seed(row.seed, len(row.ids)) >> 10) / 2**53 for row in self.rows]
            tokens = choose_tokens(logits[:, : tokenizer.vocab_size], uniforms, sampling)
        going = []
        for index, (row, token) in enumerate(zip(self.rows, self.runner.agree(tokens), strict=True)):
            row.ids.append(token)
            row.seen.append(token)
            row.stopped = token == NOT_FINITE or token in tokenizer.stop_ids or _meets(sampling.stop, row, tokenizer)
            if not row.stopped and len(row.ids) < sampling.max_tokens:
                going.append(index)
                if len(row.seen) > window:  # sliding voids the cache, so do it by a quarter, and not every token
                    row.seen, self.cache = row.seen[-(window - window // 4) :], None
        going = _with_gaps_filled(going)
        if self.cache and 0 < len(going) < len(self.rows):
            self.cache.keep_rows(going)
        self.rows = [self.rows[index] for index in going]

    def next_logits(self) -> Tensor | None:
        if not self.caches:
            return self._from_whole_rows()
        if self.cache:
            for row in self.rows:
                row.columns += 1
            ids = self._tensor([row.seen[-1:] for row in self.rows])
            return self._cached_pass(ids, self._tensor([[len(row.seen) - 1] for row in self.rows]), self.replayer)
        shared, longest = self._shared_prefix(), max(len(row.seen) for row in self.rows)
        for row in self.rows:
            row.columns = longest if shared else len(row.seen)
        if shared:
            self._cached_pass(self._tensor([shared]), self._tensor([list(range(len(shared)))]))
        distinct: dict[tuple[int, ...], int] = {}  # a group's replies have one prompt
        copies = [distinct.setdefault(tuple(row.seen), len(distinct)) for row in self.rows]
        logits = self._cached_pass(*self._padded(list(distinct), left=True, start=len(shared)))
        if self.cache is None or len(distinct) == len(copies):
            return logits
        self.cache.keep_rows(copies)
        return None if logits is None else logits[self._tensor(copies)]

    def _shared_prefix(self) -> list[int]:
        """Such as a system prompt or worked examples, which then go through the model once."""
        if len(self.rows) == 1 or self.runner.in_lockstep or not self.shares_prefix:
            return []
        columns = zip(*(row.seen[:-1] for row in self.rows), strict=False)
        return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]

    def _cached_pass(self, ids: Tensor, places: Tensor, replayer: graphs.Replayer | None = None) -> Tensor | None:
        cache = self.cache = self.cache or Cache(self.runner.device, fixed_shapes=bool(self.replayer))
        cache.make_room(*ids.shape)

        def logits(ids: Tensor, places: Tensor) -> Tensor | None:
            cache.add(places >= 0)
            return self.runner.logits(ids, places.clamp(min=0), cache, (slice(None), -1))

        return replayer(logits, cache.filled, ids, places) if replayer else logits(ids, places)

    def _from_whole_rows(self) -> Tensor | None:
        ids, places = self._padded([row.seen for row in self.rows], left=False)
        positions = places.clamp(min=0) if self.runner.model.needs_positions else None
        return self.runner.logits(ids, positions, None, (torch.arange(len(ids), device=ids.device), places.amax(dim=1)))

    def _padded(self, rows: Sequence[Sequence[int]], left: bool, start: int = 0) -> tuple[Tensor, Tensor]:
        """Ids and their places. Padding is at -1, and as position 0 each of its tokens is a document of its own."""
        length = max(map(len, rows)) - start

        def padded(values: list[int], fill: int) -> list[int]:
            padding = [fill] * (length - len(values))
            return padding + values if left else values + padding

        places = [padded(list(range(start, len(row))), -1) for row in rows]
        return self._tensor([padded(list(row[start:]), 0) for row in rows]), self._tensor(places)

    def _tensor(self, rows: list) -> Tensor:
        return to_device(rows, self.runner.device)


def _with_gaps_filled(rows: list[int]) -> list[int]:
    """The same in an order that leaves most in their places."""
    staying, last = set(rows), reversed(rows)
    return [place if place in staying else next(last) for place in range(len(rows))]


def _meets(stops: Sequence[str], row: _Row, tokenizer: Tokenizer) -> bool:
    if not stops:
        return False
    tail = tokenizer.decode((row.prompt[-1:] + row.ids)[-max(len(stop.encode()) for stop in stops) - 1 :])
    return any(stop in tail and stop in _text_of(row, tokenizer) for stop in stops)


def _text_of(row: _Row, tokenizer: Tokenizer) -> str:
    """Decoded alone, a SentencePiece continuation would lose the space that starts it."""
    ids = [token for token in row.ids if token not in tokenizer.stop_ids]
    prompt, whole = tokenizer.decode(row.prompt), tokenizer.decode(row.prompt + ids)
    return whole.removeprefix(prompt) if whole.startswith(prompt) else tokenizer.decode(ids)


def _before(stops: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
