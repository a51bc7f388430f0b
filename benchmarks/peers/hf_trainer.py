"""The Hugging Face Trainer, in one process or under torchrun."""

import argparse
import itertools
import os
from typing import Any

import torch
from common import (
    BETAS,
    CLIP_NORM,
    WEIGHT_DECAY,
    learning_rate,
    load_model,
    load_steps,
    parser,
    quickest_dtype,
    report_loss,
    stacked,
)
from transformers import Trainer, TrainerCallback, TrainingArguments


class LogLosses(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            report_loss(logs["loss"])


def settings(args: argparse.Namespace, rows_per_step: int, autocast: bool) -> dict[str, Any]:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return {
        "output_dir": str(args.inputs / "trainer"),
        "use_cpu": args.device == "cpu",
        "bf16": autocast,
        "tf32": autocast if args.device == "cuda" else None,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "ddp_backend": "gloo" if ranks > 1 and args.device == "cpu" else None,
        "ddp_find_unused_parameters": False,
        "per_device_train_batch_size": rows_per_step // ranks,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": learning_rate(args.inputs),
        "lr_scheduler_type": "constant",
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": CLIP_NORM,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    steps = load_steps(args.inputs)
    model, rows = load_model(args, torch.float32), list(itertools.chain(*steps))
    arguments = TrainingArguments(**settings(args, len(steps[0]), quickest_dtype(args.device) == torch.bfloat16))
    trainer = Trainer(model, arguments, data_collator=stacked, train_dataset=rows)
    trainer.add_callback(LogLosses())
    trainer.train()


if __name__ == "__main__":
    main()
