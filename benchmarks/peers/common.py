"""What the peers share: lmexp's initial weights, rows and settings, and the loop around a loss."""

import argparse
import json
import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from turns import report

IGNORED = -100
PADDED_WITH = {"input_ids": 0, "targets": IGNORED, "positions": 0}
BETAS, WEIGHT_DECAY, CLIP_NORM = (0.9, 0.95), 0.1, 1.0


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("inputs", type=Path, help="a folder that holds model/ and steps.pt")
    options.add_argument("--device", default="cpu")
    options.add_argument(
        "--compile", choices=["model", "blocks"], help="blocks is much quicker to start if they are many"
    )
    options.add_argument("--experts", help="transformers' kernel for them")
    return options


def quickest_dtype(device: str) -> torch.dtype:
    """A CPU without bf16 instructions takes several times as long in bf16 as in fp32."""
    if os.environ.get("BENCH_FP32"):
        return torch.float32
    return torch.bfloat16 if device != "cpu" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def load_model(args: argparse.Namespace, dtype: torch.dtype | None = None, dynamic: bool = False) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        args.inputs / "model", dtype=dtype or quickest_dtype(args.device), experts_implementation=args.experts
    )
    model.config.use_cache = False  # with a cache, packed documents would see each other
    if args.compile == "blocks":
        for block in model.model.layers:
            block.compile(dynamic=dynamic)
        model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
    if (args.inputs / "adapter").exists():
        from peft import PeftModel

        model = PeftModel.from_pretrained(
            model, args.inputs / "adapter", is_trainable=True, autocast_adapter_dtype=False
        )
    if args.compile == "model":
        model.compile(dynamic=dynamic)
    return model.to(args.device).train()


def learning_rate(inputs: Path) -> float:
    return json.loads((inputs / "lr.json").read_text())


def load_steps(inputs: Path) -> list[list[dict[str, Tensor]]]:
    """Each step's rows: `input_ids`, shifted `targets`, `positions`, and how much `padding` was cut off."""
    return torch.load(inputs / "steps.pt")


def documents_of(row: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    starts = [*(row["positions"] == 0).nonzero()[:, 0].tolist(), len(row["positions"])]
    return [{key: row[key][start:end] for key in PADDED_WITH} for start, end in pairwise(starts)]


def stacked(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    targets = torch.stack([row["targets"] for row in rows])
    return {"input_ids": torch.stack([row["input_ids"] for row in rows]), "labels": targets, "shift_labels": targets}


def packed(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The rows as lmexp arranges them. transformers finds a row's documents from its positions."""
    rows = [
        {key: pad(row[key], (0, row["padding"]), value=value) for key, value in PADDED_WITH.items()} for row in rows
    ]
    return stacked(rows) | {"position_ids": torch.stack([row["positions"] for row in rows])}


def decay_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [weight for weight in trained if weight.ndim < 2], "weight_decay": 0.0},
    ]


def train(
    model: torch.nn.Module, batches: list[dict[str, Tensor]], loss_of: Callable[..., Tensor], args: argparse.Namespace
) -> None:
    optimizer = torch.optim.AdamW(decay_groups(model), learning_rate(args.inputs), BETAS, fused=True)
    for batch in batches:
        loss = loss_of(**{key: value.to(args.device) for key, value in batch.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        report_loss(loss.item())


def report_loss(loss: float) -> None:
    peak = torch.accelerator.max_memory_allocated() if torch.accelerator.is_available() else None
    report({"train/loss": loss, "perf/peak_memory_bytes": peak})
