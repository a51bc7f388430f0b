"""Show the data's statistics, and the rows of one step with their targets marked."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.config import Config, compose
from lmexp.config.components import build_part
from lmexp.config.keys import flatten
from lmexp.config.setup import resolve_setup
from lmexp.console import say, warn
from lmexp.contracts import IGNORED, Dataset, Row, Tokenizer
from lmexp.data.chat.template import any_of
from lmexp.data.order import BatchSizes, rows_of_step
from lmexp.data.overlap import check_fit_to_train
from lmexp.data.rows import padded, text_ids
from lmexp.errors import UserError
from lmexp.objectives import Grpo
from lmexp.run.resolving import resolve_data


def main(argv: list[str]) -> None:
    command = parser("data", __doc__)
    command.add_argument(
        "--step", type=int, default=1, help="the step whose rows to show, counting from 1; default: %(default)s"
    )
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    if args.step < 1:
        raise UserError(f"--step counts from 1, and is {args.step}.")
    with stdout_reserved():
        config, dataset = resolve_data(resolve_setup(compose(args.overrides, args.config_dirs)).config)
        warnings = [*dataset.warnings, *check_fit_to_train(dataset)]
        updates = config["objective"].get("updates", 1) if dataset.kind == "prompts" else 1  # on the same prompts
        rows = rows_of_step(
            dataset.train, (args.step - 1) // updates + 1, BatchSizes.of(config["train"]), config["seed"]
        )
        answers = checked_answers(config, dataset, rows)
    for warning in warnings:
        warn(warning)
    if args.json:
        report = {"statistics": statistics(dataset), "warnings": warnings, "step": args.step}
        lists = [as_lists(padded(row, dataset.seq_len)) for row in rows]
        report |= {"labels": [row.labels for row in list[Any](rows)]} if dataset.kind == "labelled" else {}
        print_json(report | {"rows": lists} | ({"answers": answers} if any(answers) else {}))
        return
    for name, value in flatten(statistics(dataset)).items():
        if value is not None:
            say(f"{name:<28} {value:,}" if type(value) is int else f"{name:<28} {value}")
    say(f"\nStep {args.step}, with the targets «marked»:")
    usual = dataset.usual_len or dataset.seq_len
    for number, (row, aliases) in enumerate(zip(rows, answers, strict=True), 1):
        padding = (usual if row.tokens <= usual else dataset.seq_len) - row.tokens
        say(f"\n{number:>3}  {marked(row, dataset.tokenizer)}" + (f"  (+{padding} padding)" if padding else ""))
        if labels := getattr(row, "labels", None):
            say(f"     labels: {', '.join('desirable' if each else 'undesirable' for each in labels)}")
        if aliases:
            say(f"     answer: {escaped(' | '.join(aliases))}")


def checked_answers(config: Config, dataset: Dataset, rows: Sequence[Any]) -> list[list[str]]:
    """Of each row, as the reward reads them. What training would refuse is refused."""
    objective = dataset.kind == "prompts" and build_part(config, "objective", tokenizer=dataset.tokenizer)
    if not isinstance(objective, Grpo):
        return [[] for _ in rows]
    objective.check(dataset)
    return [objective.rewards.answers_of(row.record) for row in rows]


def statistics(dataset: Dataset) -> dict[str, Any]:
    return {
        "vocab_size": dataset.tokenizer.vocab_size,
        "seq_len": dataset.seq_len,
        **({"usual_len": dataset.usual_len} if dataset.usual_len else {}),
        "rows_per_epoch": dataset.rows_per_epoch,
        "validation_rows": len(dataset.validation),
        **dataset.statistics,
    }


def as_lists(row: Row) -> dict[str, list[int]]:
    return {"input_ids": row.input_ids.tolist(), "targets": row.targets.tolist(), "positions": row.positions.tolist()}


def marked(row: Row, tokenizer: Tokenizer) -> str:
    """On one line: what a terminal would obey, such as a line end, is shown as its escape.

    Text that only spells a special token is labelled, since the model reads it as other ids.
    """
    ids, targets = text_ids(row), row.targets[: row.tokens].tolist()
    loss_mask = [False, *(target != IGNORED for target in targets)]
    special = {id_: each.content for id_, each in getattr(tokenizer, "added_tokens", {}).items() if each.special}
    spelled, text = re.compile(any_of(special.values())), ""
    for is_target, run in itertools.groupby(zip(ids, loss_mask, strict=False), key=lambda pair: pair[1]):
        part = ""
        for are_special, stretch in itertools.groupby((id_ for id_, _ in run), key=special.__contains__):
            decoded = tokenizer.decode(list(stretch))
            part += decoded if are_special else spelled.sub(r"⟦text: \g<0>⟧", decoded)
        text += f"«{part}»" if is_target else part
    return escaped(text)


def escaped(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
