"""Hold a conversation with a model. Each line of standard input is a message, and Ctrl-D ends."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from lmexp.commands import common
from lmexp.console import printable, say, warn_once
from lmexp.contracts import Sampling
from lmexp.data import Record
from lmexp.data.chat.conversations import read_prompt
from lmexp.data.chat.encoding import PromptEncoder
from lmexp.errors import UserError
from lmexp.weights.loading import load_model, with_weights

PART_OF_A_CHARACTER = "\ufffd"  # as it decodes, until its other bytes have come


def main(argv: list[str]) -> None:
    command = common.parser("chat", __doc__)
    command.add_argument("model", metavar="MODEL", help=common.MODEL)
    command.add_argument("--system", help="a system message that opens the conversation")
    common.add_sampling(command)
    common.add_step(command)
    common.add_weights(command)
    common.add_overrides(command)
    args = command.parse_args(argv)
    sampling, overrides = common.sampling_of(args), with_weights(args.overrides, args.weights)
    with common.stdout_reserved():
        model, tokenizer = load_model(args.model, overrides, args.step, args.config_dirs)
    # After the hardware has set its environment.
    from lmexp.models.generate import Runner, check_lengths, generate, length_made_for, seeds_for

    encoder, runner = PromptEncoder(tokenizer), Runner(model, next(model.parameters()).device)
    messages: list[dict[str, str]] = []
    if not encoder.template:
        raise UserError(
            f"{args.model} has no chat template. Tune it with data=chat, or continue text with `lmexp generate`."
        )

    def encoded(number: int) -> list[int]:
        prompt = read_prompt(record := Record(f"Line {number}", {"prompt": messages}), system=args.system)
        with record.named_in_errors():
            return encoder(prompt)

    for number, line in enumerate(_lines(), 1):
        if not line.strip():
            continue
        if re.search("[\ud800-\udfff]", line):
            raise UserError(f"Line {number} is not UTF-8 text: convert it, or check the terminal's encoding.")
        messages.append({"role": "user", "content": line})
        while len(ids := encoded(number)) > (limit := length_made_for(model)) and len(messages) > 1:
            del messages[:2]  # whole turns, so that the system message and the template stay intact
            warn_once(f"The conversation has outgrown the model's {limit:,} tokens, so its oldest turns are dropped.")
        check_lengths(model, [ids])
        printer = _Printer(sampling)
        (reply,) = generate(runner, tokenizer, [ids], seeds_for([ids], sampling), sampling, printer.so_far)
        printer.show(text := reply.text if reply.stopped else reply.text.rstrip(PART_OF_A_CHARACTER))
        say()
        if not reply.stopped:
            warn_once(f"A reply was cut at {sampling.max_tokens} tokens. --max-tokens allows more.")
        messages.append({"role": "assistant", "content": text})


class _Printer:
    """Prints a growing reply. What is printed cannot be taken back, so it waits with what may yet change."""

    def __init__(self, sampling: Sampling) -> None:
        self.printed, self.held = 0, max(map(len, sampling.stop), default=1) - 1

    def so_far(self, text: str) -> None:
        self.show(text.rstrip(PART_OF_A_CHARACTER)[: -self.held or None])

    def show(self, text: str) -> None:
        print(printable(text[self.printed :]), end="", flush=True)
        self.printed = max(self.printed, len(text))


def _lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]  # to be refused by its line
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import_module("readline")  # which gives `input` its editing keys and history
    with suppress(EOFError):
        while True:
            yield input("> " * is_terminal).removeprefix("\ufeff").removesuffix("\r")
    if is_terminal:
        say()
