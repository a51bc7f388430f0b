"""Refuse what does not combine, and try a run's components on made-up values, so that they fail before launch."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from lmexp.contracts import Dataset
from lmexp.errors import UserError
from lmexp.models import Decoder, LanguageModel
from lmexp.models.decoder.config import check_length
from lmexp.models.decoder.trial import Findings
from lmexp.objectives import Objective, trial
from lmexp.optim.patterns import first_rules, matching
from lmexp.run.summary import short_name

if TYPE_CHECKING:
    from lmexp.parallel.dims import ParallelDims
    from lmexp.run.parts import Run

MOST_TOKENS_PER_STEP = 2**29


def check_data_fits(dataset: Dataset, model: LanguageModel) -> None:
    check_length(model.context_length, dataset.seq_len)
    if dataset.largest_id >= model.vocab_size:
        raise UserError(
            f"The data holds token id {dataset.largest_id}, beyond the model's vocabulary of "
            f"{model.vocab_size}: choose the tokenizer that made the data, or set "
            f"model.vocab_size={max(dataset.largest_id + 1, dataset.tokenizer.vocab_size)} or more."
        )


def check_step_size(run: Run) -> None:
    if run.global_batch_size * run.seq_len > MOST_TOKENS_PER_STEP:
        raise UserError(
            f"train.batch_size={run.config['train']['batch_size']} rows of data.seq_len={run.seq_len} tokens are over "
            f"the limit of {MOST_TOKENS_PER_STEP:,} tokens a step. The batch size counts rows, not tokens."
        )


def check_before_arranging(run: Run) -> None:
    syncs = len(run.config["sync"]) > 1
    if syncs and not run.layout.live_weights:
        raise UserError("DeepSpeed's weights cannot be synchronised: use sync=none, or a native layout.")
    if syncs and run.quantize and not run.quantize.synchronises:
        raise UserError("Replicas cannot average int8 weights: use quantize=int8_mixed, or sync=none.")
    _check_objective(run)


def check_dims(run: Run, dims: ParallelDims) -> None:
    _check_objective_on(run, dims)
    if run.quantize:
        run.hardware.require_feature(run.quantize.feature)
        run.quantize.check(run.optimizer if run.trains else None, dims)


def _check_objective(run: Run) -> None:
    wanted, kind = run.row_objective.data_kind, run.dataset.kind
    if run.trains and kind not in (None, wanted):
        fixes = {"preference": ("data=preference", "objective=dpo"), "prompts": ("data=prompts", "objective=grpo")}
        data, objective = (
            fixes.get(wanted, ["data=text or data=chat"])[0],
            fixes.get(str(kind), ["objective=cross_entropy"])[-1],
        )
        raise UserError(
            f"The objective {short_name(run.config['objective'])} cannot train on {short_name(run.config['data'])} "
            f"data: give it {data}, or use {objective} for this data."
        )


def _check_objective_on(run: Run, dims: ParallelDims) -> None:
    if run.teacher:
        run.teacher.check(dims)
    if not run.row_objective.samples:
        return
    if dims.replicas > 1:
        raise UserError("Replicas read their rows ahead of time, and these are sampled at each step: use sync=none.")
    sizes = [run.config["train"]["batch_size"], *(stage["batch_size"] for stage in run.batch_sizes.ramp)]
    if uneven := [size for size in sizes if size % dims.readers]:
        raise UserError(
            f"A step of {uneven[0]} prompts does not divide among {dims.readers} data-parallel ranks: make "
            f"train.batch_size a multiple of {dims.readers}."
        )


def check_parts(run: Run) -> None:
    try:
        optimizer = run.optimizer([{"params": [torch.zeros(2, 2, requires_grad=True)]}])
    except ValueError as error:
        raise UserError(f"optimizer: {error}") from None
    rules = run.config["train"]["param_groups"]
    first_rules(run.model, rules)
    if any(rule.get("weight_decay") for rule in rules) and "weight_decay" not in optimizer.param_groups[0]:
        raise UserError(f"train.param_groups sets a weight_decay, and {type(optimizer).__name__} has none.")
    if unfilled := [name for name, buffer in run.model.named_buffers() if buffer.is_meta]:
        raise UserError(
            f"The buffer {unfilled[0]} is made from a weight, which has no value yet while the model is built. "
            "Make it a parameter with requires_grad=False, which checkpoints then hold too."
        )
    of_parts = tried_blocks(run).names
    run.row_objective.check(run.dataset)
    if both := tried_objective(run).names & of_parts:
        raise UserError(f"The objective and a part of the model would both log train/{min(both)}: rename one.")
    run.monitors.rehearse()


def group_sizes(run: Run) -> dict[str, list[dict[str, Any]]]:
    """The trained parameters that each of `train.param_groups` has, and the ones that each pattern freezes."""
    model, train = run.model, run.config["train"]
    first, sizes = first_rules(model, train["param_groups"]), Counter[int | None]()
    for weight in model.parameters():
        sizes[first.get(weight)] += weight.numel() * weight.requires_grad
    groups = [rule | {"parameters": sizes[index]} for index, rule in enumerate(train["param_groups"])]
    frozen = {pattern: sum(map(torch.numel, matching(model, pattern, "train.freeze"))) for pattern in train["freeze"]}
    return {
        "param_groups": [*groups, {"match": None, "parameters": sizes[None]}],
        "frozen": [{"match": pattern, "parameters": count} for pattern, count in frozen.items()],
    }


def tried_objective(run: Run) -> trial.Findings:
    if run.objective is None or isinstance(run.objective, Objective):
        return trial.Findings(set(), False)
    return trial.try_objective(run.objective, run.model.vocab_size)


def tried_blocks(run: Run) -> Findings:
    return run.plain_model.findings if isinstance(run.plain_model, Decoder) else Findings(set(), set(), set())
