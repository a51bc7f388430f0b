"""Sample text from a run, a Hugging Face folder or a hub model."""

import sys

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.console import printable, say
from lmexp.contracts import Tokenizer
from lmexp.data import chat_prompt
from lmexp.errors import UserError
from lmexp.run.loading import load_model


def main(argv: list[str]) -> None:
    command = parser("generate", __doc__)
    command.add_argument("model", metavar="MODEL")
    command.add_argument("--prompt", default="", help="the text to continue; by default a new document")
    command.add_argument("--chat", action="store_true", help="reply to the prompt, under the chat template")
    command.add_argument("--system", help="a system message; implies --chat")
    command.add_argument("--max-tokens", type=int, default=200, help="default: %(default)s")
    command.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: %(default)s")
    command.add_argument("--top-k", type=int, default=50, help="0 is every token; default: %(default)s")
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--step", type=int, help="of the run's checkpoint; the latest by default")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    sampling = {key: vars(args)[key] for key in ("max_tokens", "temperature", "top_k", "seed")}
    for key, value in sampling.items():
        if not 0 <= value <= sys.maxsize:
            raise UserError(f"--{key.replace('_', '-')} must be between 0 and 2^63, and is {value}.")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt + (args.system or "")):
        raise UserError("The prompt is not UTF-8 text: convert it, or check the terminal's encoding.")
    chat = args.chat or args.system is not None
    with stdout_reserved():
        model, tokenizer = load_model(args.model, args.overrides, args.step, args.config_dirs)
        from lmexp.models import generate_text  # torch loads only after the hardware has set its environment

        ids = chat_ids(tokenizer, args.prompt, args.system) if chat else text_ids(tokenizer, args.prompt)
        text = generate_text(model, tokenizer, ids, **sampling)
    if args.json:
        print_json({"prompt": args.prompt, "text": text})
    else:
        say(printable(text if chat else args.prompt + text))


def text_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    return start + tokenizer.encode([prompt])[0].tolist()


def chat_ids(tokenizer: Tokenizer, prompt: str, system: str | None) -> list[int]:
    turns = {"system": system, "user": prompt}
    return chat_prompt(tokenizer, [{"role": role, "content": text} for role, text in turns.items() if text is not None])
