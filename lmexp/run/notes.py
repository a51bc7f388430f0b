"""Warnings about a run that is allowed."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from lmexp.models import MoE
from lmexp.models.hub.causal_lm import HFCausalLM
from lmexp.models.leaks import ADVICE
from lmexp.run.checks import group_sizes, tried_blocks, tried_objective
from lmexp.run.summary import short_name

if TYPE_CHECKING:
    from lmexp.run.parts import Run

PRETRAINING_MUON_RATE = 0.02


def notes_on(run: Run) -> list[str]:
    """What is allowed, and may not be what the user meant. Call it while the model is still whole."""
    notes = [*run.layout.notes, *_notes_on_tuning(run)]
    notes += [
        f"train.param_groups has nothing to train under {group['match']!r}: all that it fits is frozen, or taken "
        "by an earlier group."
        for group in group_sizes(run)["param_groups"][:-1]
        if not group["parameters"]
    ]
    if run.objective and not run.model.applies_objective:
        notes.append(
            f"The objective takes the place of the loss that {type(run.model).__name__} computes, with any term that "
            "it adds, and holds a micro-batch's logits."
        )
    if isinstance(run.model, HFCausalLM) and run.model.experts > 1:
        notes.append(
            "This mixture of experts runs in transformers' own code, where it trains with no load-balancing loss: "
            "its experts may fall out of use."
        )
    if any(isinstance(layer, MoE) and layer.top_k == 1 and layer.renormalize for layer in run.model.modules()):
        notes.append(
            "With top_k=1 and renormalize=true the chosen expert's weight is always 1, so the router learns nothing "
            "from the objective: set model.mlp.renormalize=false."
        )
    optimizer = short_name(run.config["optimizer"])
    if any(map(run.config["model"].get, ("base_width", "base_layers"))) and not re.search("Adam|^Muon$", optimizer):
        notes.append(f"Rates transfer for Adam and Muon. {optimizer} gets Adam's factors, which may not suit it.")
    found = tried_blocks(run)
    if leaks := sorted(found.leaks - (set() if run.spec.isolated else {"other documents of a row"})):
        notes.append(
            f"In a block of this model a token sees {' and '.join(leaks)}, so the loss will be too good to be true. "
            + ADVICE
        )
    if found.mixing:
        notes.append(
            f"The value {min(found.mixing)!r} depends on other rows, so it will change with the layout and the "
            "micro-batch: take its statistics over each row alone."
        )
    if tried_objective(run).mixes_tokens:
        notes.append(
            "The objective's loss for a token depends on other tokens or on chance, so it will change with the layout."
        )
    return notes


def _notes_on_tuning(run: Run) -> list[str]:
    notes, optimizer = [], run.config["optimizer"]
    is_trained = run.config["init_from"] or run.config["fork_from"] or run.model.open_pretrained
    is_default = optimizer["_target_"] == "lmexp.optim.Muon" and optimizer["lr"] >= PRETRAINING_MUON_RATE
    if is_trained and is_default and (run.adapter or run.row_objective.data_kind != "text"):
        notes.append(
            f"Muon at a rate of {optimizer['lr']:g} is for pretraining, and will undo what the model knows. Use "
            "optimizer=adamw, with optimizer.lr=2e-4 for an adapter and 1e-6 without one."
        )
    if run.adapter and run.adapter.base != "auto" and not run.dims.packs_base:
        notes.append(
            f"This layout holds the {run.adapter.base} base as floats. The curve is the same, but no memory is saved: "
            "parallel=ddp, fsdp and pipeline keep it packed."
        )
    return notes
