"""DPO through LoRA, by hand or with TRL. Like lmexp, both score the reference before the first step."""

import argparse
from typing import Any

import torch
from common import IGNORED, documents_of, load_model, load_steps, parser, train
from hf_trainer import LogLosses, settings
from torch import Tensor
from torch.nn import functional

BETA = 0.1


def as_one_row(documents: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    row = {key: torch.cat([each[key] for each in documents]) for key in ("input_ids", "targets", "positions")}
    scored = (row["targets"] != IGNORED).nonzero()[:, 0]
    return row | {"scored": scored, "owners": (row["positions"] == 0).cumsum(dim=0)[scored] - 1}


def leads(model: Any, input_ids: Tensor, targets: Tensor, positions: Tensor, scored: Tensor, owners: Tensor) -> Tensor:
    """Each chosen reply's log-probability less the rejected one's. There is no padding, and prompts get no logits."""
    logits = model(input_ids=input_ids[None], position_ids=positions[None], logits_to_keep=scored).logits[0]
    nats = functional.cross_entropy(logits.float(), targets[scored], reduction="none")
    sums = nats.new_zeros(int(owners[-1]) + 1).index_add(0, owners, nats)
    return sums[1::2] - sums[::2]


def by_hand(steps: list[list[dict[str, Tensor]]], args: argparse.Namespace) -> None:
    model, batches = load_model(args, dynamic=True), list(map(as_one_row, steps))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for batch in batches:
            batch["reference"] = leads(model, **{key: each.to(args.device) for key, each in batch.items()})

    def loss_of(reference: Tensor, **batch: Tensor) -> Tensor:
        return -functional.logsigmoid(BETA * (leads(model, **batch) - reference)).mean()

    train(model, batches, loss_of, args)


def as_trl_pair(chosen: dict[str, Tensor], rejected: dict[str, Tensor]) -> dict[str, list[int]]:
    replies = [each["targets"][each["targets"] != IGNORED].tolist() for each in (chosen, rejected)]
    prompt = chosen["input_ids"][: len(chosen["input_ids"]) - len(replies[0]) + 1].tolist()
    return {"prompt_ids": prompt, "chosen_ids": replies[0], "rejected_ids": replies[1]}


def with_trl(steps: list[list[dict[str, Tensor]]], args: argparse.Namespace) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    class OnTheSamePairs(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def get_train_dataloader(self) -> Any:
            pairs = iter(self.train_dataset)
            return [self.data_collator([next(pairs) for _ in step[::2]]) for step in steps]

    pairs = [as_trl_pair(*step[index : index + 2]) for step in steps for index in range(0, len(step), 2)]
    config = DPOConfig(**settings(args, 8, autocast=False), beta=BETA, precompute_ref_log_probs=True, max_length=None)
    tokenizer = AutoTokenizer.from_pretrained(args.inputs / "model")
    trainer = OnTheSamePairs(
        load_model(args, dynamic=True), args=config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    trainer.add_callback(LogLosses())
    trainer.train()


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--trl", action="store_true")
    args = options.parse_args()
    steps = [[each for row in rows for each in documents_of(row)] for rows in load_steps(args.inputs)]
    (with_trl if args.trl else by_hand)(steps, args)
