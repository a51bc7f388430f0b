"""Sample text from a run, a Hugging Face folder or a hub model, or from several side by side."""

import argparse
from collections import Counter
from contextlib import nullcontext
from typing import Any

from lmexp.commands import common
from lmexp.console import printable, say, warn, warn_once
from lmexp.data import Record, read_records
from lmexp.data.chat.conversations import read_prompt
from lmexp.data.chat.encoding import PromptEncoder
from lmexp.data.sources.chat import notes_on
from lmexp.errors import UserError
from lmexp.store.folder import Step
from lmexp.weights.loading import load_model, with_weights


def main(argv: list[str]) -> None:
    command = common.parser("generate", __doc__)
    common.add_models(command)
    command.add_argument(
        "--prompt",
        action="append",
        default=[],
        help="the text to continue; may repeat; by default a new document starts",
    )
    command.add_argument(
        "--prompts", metavar="FILE", help="a file of records, each with a `prompt` of text or messages"
    )
    command.add_argument("--chat", action="store_true", help="apply the chat template, and print only the reply")
    command.add_argument("--system", help="a system message; implies --chat")
    common.add_sampling(command)
    common.add_step(command)
    common.add_weights(command)
    common.add_json(command)
    args = command.parse_args(argv)
    (models, overrides), sampling, records = common.models_of(args), common.sampling_of(args), _records(args)
    prompts = [read_prompt(record, chat=args.chat, system=args.system) for record in records]  # before a model loads

    def texts_of(name: str, step: Step) -> list[str]:
        """One model is in memory at a time."""
        with common.stdout_reserved(), Record(name, {}).named_in_errors() if len(models) > 1 else nullcontext():
            model, tokenizer = load_model(name, with_weights(overrides, args.weights), step, args.config_dirs)
            from lmexp.models import generate_texts  # torch loads only after the hardware has set its environment

            encoder, counts, ids = PromptEncoder(tokenizer), Counter(rows=len(records)), []
            for record, prompt in zip(records, prompts, strict=True):
                with record.named_in_errors():
                    ids.append(encoder(prompt, None if isinstance(prompt, str) else counts))
            for note in notes_on("Prompts", counts, advice=""):
                warn(note)
            if encoder.template and any(prompt and isinstance(prompt, str) for prompt in prompts):
                warn_once("The model has a chat template, but continues this prompt as text. For a reply, add --chat.")
            return generate_texts(model, tokenizer, ids, **vars(sampling))

    def report_of(texts: list[str]) -> dict[str, Any]:
        results = [{"prompt": record.get("prompt"), "text": text} for record, text in zip(records, texts, strict=True)]
        return {"results": results} if is_list else results[0]

    names, by_model = [name for name, _ in models], [texts_of(*each) for each in models]
    is_list = args.prompts or len(records) > 1
    rows = [
        [printable((prompt if isinstance(prompt, str) else "") + text) for text in texts]
        for prompt, *texts in zip(prompts, *by_model, strict=True)
    ]
    if args.json and len(models) > 1:
        common.print_json({"models": [{"model": a} | report_of(b) for a, b in zip(names, by_model, strict=True)]})
    elif args.json:
        common.print_json(report_of(by_model[0]))
    elif len(models) > 1:
        from lmexp.compare.output import Cells, print_report

        numbered = [[f"[{number}]", *row] for number, row in enumerate(rows, 1)]
        print_report([Cells(["", *names], numbered, texts=len(names))])
    elif is_list:
        say("\n\n".join(f"[{number}] {row[0]}" for number, row in enumerate(rows, 1)))
    else:
        say(rows[0][0])


def _records(args: argparse.Namespace) -> list[Record]:
    if any("\ud800" <= character <= "\udfff" for character in "".join([*args.prompt, args.system or "", *args.stop])):
        raise UserError("The prompt is not UTF-8 text: convert it, or check the terminal's encoding.")
    if args.prompts is None:
        return [Record("--prompt", {"prompt": each}) for each in args.prompt or [""]]
    if args.prompt:
        raise UserError("Give --prompt or --prompts, and not both.")
    advice = 'Write a line such as {"prompt": "Hello"} for each.'
    try:
        records = list(read_records(args.prompts, key="--prompts"))
    except UserError as error:
        raise UserError(f"{error} {advice}") from None
    if not records:
        raise UserError(f"{args.prompts} holds no prompts. {advice}")
    return records
