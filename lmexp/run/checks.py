"""Refuse what does not combine, and try a run's components on made-up values, so that they fail before launch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from lmexp.config import Config
from lmexp.config.components import locate, short_name, takes
from lmexp.config.keys import starts_trained
from lmexp.contracts import Dataset
from lmexp.errors import UserError
from lmexp.models import LanguageModel, MoE
from lmexp.models.config import check_length
from lmexp.models.experts import experts_in
from lmexp.models.hub.causal_lm import HFCausalLM
from lmexp.objectives import Objective
from lmexp.optim.groups import first_rules, matching, named_groups, takes_shards, update_rule
from lmexp.optim.whole import Trial
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.layout import Layout
from lmexp.parallel.spec import TrainSpec
from lmexp.run.resolving import MOST_PASSES
from lmexp.store import RunFolder, find_checkpoint
from lmexp.user_code import targets_in
from lmexp.verify.leaks import ADVICE
from lmexp.weights.blueprint import Blueprint
from lmexp.weights.teacher import TeacherOf

FOR_DATA = {
    "preference": ("data=preference with pairs of a chosen and a rejected reply", "objective=dpo"),
    "labelled": ("data=preference", "objective=kto"),
    "prompts": ("data=prompts", "objective=grpo"),
}
MOST_TOKENS_PER_STEP = 2**29


def check_data_fits(dataset: Dataset, model: LanguageModel) -> None:
    check_length(model.context_length, dataset.seq_len)
    if dataset.largest_id >= model.vocab_size:
        raise UserError(
            f"The data holds token id {dataset.largest_id}, beyond the model's vocabulary of "
            f"{model.vocab_size}: choose the tokenizer that made the data, or set "
            f"model.vocab_size={max(dataset.largest_id + 1, dataset.tokenizer.vocab_size)} or more."
        )


def check_step_size(batch_size: int, rows: int, seq_len: int) -> None:
    if rows * seq_len > MOST_TOKENS_PER_STEP:
        raise UserError(
            f"train.batch_size={batch_size} rows of data.seq_len={seq_len} tokens are over the limit of "
            f"{MOST_TOKENS_PER_STEP:,} tokens a step. The batch size counts rows, not tokens."
        )


def check_sync(blueprint: Blueprint, layout: Layout) -> None:
    syncs = len(blueprint.config["sync"]) > 1
    if syncs and not layout.live_weights:
        raise UserError("DeepSpeed's weights cannot be synchronised: use sync=none, or a native layout.")
    if syncs and blueprint.quantize and not blueprint.quantize.synchronises:
        raise UserError("Replicas cannot average int8 weights: use quantize=int8_mixed, or sync=none.")


def check_trainable(blueprint: Blueprint, data_kind: str | None, objective: Objective) -> None:
    config, model = blueprint.config, blueprint.model
    if data_kind and not objective.takes(data_kind):
        data = FOR_DATA.get(objective.data_kind, ["data=text or data=chat"])[0]
        other = FOR_DATA.get(data_kind, ["objective=cross_entropy"])[-1]
        given = "single replies with labels" if data_kind == "labelled" else f"{short_name(config['data'])} data"
        raise UserError(
            f"The objective {short_name(config['objective'])} cannot train on {given}: give it {data}, or use "
            f"{other} for this data."
        )
    if _is_unbalanced(model, config) and config["model"].get("balance"):
        raise UserError(
            "This mixture of experts runs in transformers' own code, which has no balancing loss for it, so its "
            "experts may fall out of use. To train it without one, set model.balance=none."
            + " To add one, set model.balance_weight=0.01."
            * cast(HFCausalLM, model).gives_router_logits
        )


def _is_unbalanced(model: LanguageModel, config: Config) -> bool:
    """Whether it is a wrapped mixture with no balancing loss, though nobody asked for that."""
    is_mixture = isinstance(model, HFCausalLM) and model.experts > 1
    return is_mixture and not model.reports_values and config["model"].get("balance") != "none"


def check_sampling(train: Config, updates: int, dims: ParallelDims) -> None:
    if updates > 1 and train["batch_ramp"]:
        raise UserError("A set of samples keeps its size for all of objective.updates: set train.batch_ramp=[].")
    if dims.replicas > 1:
        raise UserError("Replicas read their rows ahead of time, and these are sampled at each step: use sync=none.")
    sizes = [each["batch_size"] for each in (train, *train["batch_ramp"])]
    if uneven := [size for size in sizes if size % dims.readers]:
        raise UserError(
            f"A step of {uneven[0]} prompts does not divide among {dims.readers} data-parallel ranks: make "
            f"train.batch_size a multiple of {dims.readers}."
        )


def check_whole_steps(config: Config, dims: ParallelDims) -> None:
    train, cause = config["train"], f"{short_name(config['objective'])} compares the rows of a step"
    if dims.replicas > 1:
        raise UserError(f"{cause} under one model, and replicas each have their own: use sync=none.")
    if any(each["batch_size"] < 2 for each in (train, *train["batch_ramp"])):
        raise UserError(f"{cause}: set train.batch_size to 2 or more. To save memory, lower train.micro_batch_size.")


def check_objective_is_fixed(train: Config) -> None:
    if keys := [each["key"] for each in train["schedules"] if each["key"].startswith("objective.")]:
        raise UserError(f"Replicas make their rows ahead of time, so {keys[0]} cannot follow the step: use sync=none.")


def check_parts(blueprint: Blueprint, spec: TrainSpec, dataset: Dataset) -> None:
    spec.objective.check(dataset)
    if (faults := faults_of(blueprint, spec)) and not _goes_on(blueprint.config):
        raise UserError(faults[0])


def check_hidden_targets(blueprint: Blueprint, objective: Objective | None, teacher: TeacherOf | None) -> None:
    """A model that is not causal would read each next token from its input."""
    if teacher and not teacher.model.causal:
        raise UserError(f"The teacher {teacher.name} is not causal, so it has no distribution over next tokens.")
    if blueprint.model.causal:
        return
    if objective and not (objective.overrides("change_row") or objective.overrides("steps")):
        raise UserError(
            "With model.causal=false a token sees the next one, which this objective has it predict. Give the "
            "objective a method change_row that hides the targets, or set model.causal=true."
        )
    if objective and blueprint.config["run"]["metric"] == "val/loss":
        raise UserError(
            "With model.causal=false there is no val/loss. Give the objective a method validate, and name one of its "
            "results as the objective's metric, or set run.metric=train/loss."
        )
    if others := [name for name, node in blueprint.config["eval"].items() if not takes(node, "causal")]:
        raise UserError(
            f"eval.{others[0]} may score next tokens, which this model sees. Leave it out or, if it is your own, have "
            "its constructor take the argument causal."
        )


def check_optimizer(config: Config, spec: TrainSpec, dims: ParallelDims) -> None:
    groups = named_groups(spec.model, spec.decay_norms_and_biases, spec.param_groups)
    trial = Trial(spec.optimizer, spec.model, groups, torch.device("cpu"))
    try:
        optimizer = trial.build()
    except ValueError as error:
        raise UserError(f"optimizer: {error}") from None
    decays = any(rule.get("weight_decay") and not rule.get("optimizer") for rule in spec.param_groups)
    if decays and "weight_decay" not in optimizer.defaults:
        raise UserError(f"train.param_groups sets a weight_decay, and {short_name(config['optimizer'])} has none.")
    if len(dims.stages) > 1 and not takes_shards(spec.optimizer) and trial.couples and not _goes_on(config):
        raise UserError(
            f"{short_name(config['optimizer'])} updates each parameter from the gradients of the others too, and a "
            "pipeline stage has only its own: use a layout without stages, such as parallel=fsdp."
        )


def check_patience(config: Config, dataset: Dataset) -> None:
    if not config["train"]["patience"]:
        return
    metric = config["run"]["metric"]
    if metric.startswith("ema/") and config["train"]["ema_decay"] is None:
        raise UserError(f"train.patience waits for run.metric={metric}, which needs train.ema_decay: set that.")
    lacks_rows = metric.removeprefix("ema/").startswith("val/") and dataset.kind and not len(dataset.validation)
    if lacks_rows or metric.startswith(("train/", "perf/")) or not evals_of_metric(config):
        raise UserError(
            f"train.patience counts evaluations of run.metric={metric}, and this run makes none while it trains. Name "
            "the metric of an eval whose `every` is set. val/loss needs eval.loss.every and validation data."
        )


def notes_on_patience(config: Config, steps: int) -> list[str]:
    patience, every = config["train"]["patience"], min(evals_of_metric(config).values(), default=0)
    return [
        f"train.patience={patience} cannot end this run early, with an evaluation every {every} of its {steps} steps. "
        "Lower the eval's `every`, such as eval.loss.every."
    ] * bool(patience and (patience + 1) * every >= steps)


def evals_of_metric(config: Config) -> dict[str, int]:
    """The `every` of those that may give `run.metric`. One that is not named after an eval may be of any but `loss`."""
    every = {name: node["every"] for name, node in config["eval"].items()}
    name = config["run"]["metric"].removeprefix("ema/").partition("/")[0]
    names = ["loss"] if name == "val" else [name] if name in every.keys() - {"loss"} else every.keys() - {"loss"}
    return {name: every[name] for name in names if every.get(name)}


def check_no_leaks(leaks: Sequence[str], config: Config) -> None:
    if leaks:
        on_rows = " Or let documents see each other: data.isolate_documents=false."
        raise UserError(
            f"In this model a token sees {' and '.join(leaks)}, so its loss would be too good to be true. {ADVICE}"
            + on_rows * (leaks == ["other documents of a row"] and "isolate_documents" in config["data"])
        )


def faults_of(blueprint: Blueprint, spec: TrainSpec) -> list[str]:
    """Why this run would train something else than its config says. Only one that has begun may go on despite them."""
    config = blueprint.config
    is_meant = starts_trained(config) or "mlp.renormalize" in config["run"]["model_overrides"]
    return [*spec.findings.faults, *([] if is_meant else _idle_routers(blueprint.model))]


def _idle_routers(model: LanguageModel) -> list[str]:
    return [
        "With top_k=1 and renormalize=true the chosen expert's weight is always 1, so the router learns nothing from "
        "the objective: give the mixture renormalize=false."
    ] * any(isinstance(layer, MoE) and layer.top_k == 1 and layer.renormalize for layer in model.modules())


def _goes_on(config: Config) -> bool:
    """Whether it has trained before, in its own folder or as a fork's parent with the same model and objective."""
    if (folder := config["run"]["dir"]) and RunFolder(Path(folder).expanduser()).started:
        return True
    if not (config["fork_from"] and (parent := find_checkpoint(config["fork_from"]))):
        return False
    before = RunFolder(parent.run_path).config
    return all([*targets_in(before[key])] == [*targets_in(config[key])] for key in ("model", "objective"))


def notes_on(blueprint: Blueprint, spec: TrainSpec) -> list[str]:
    """Warnings about a run that is allowed."""
    config, model = blueprint.config, blueprint.model
    notes = [*spec.findings.faults, *_idle_routers(model)]
    notes += [
        f"train.param_groups has nothing to train under {group['match']!r}: all that it fits is frozen, or taken "
        "by an earlier group."
        for group in group_sizes(model, config["train"])["param_groups"][:-1]
        if not group["parameters"]
    ]
    if _is_unbalanced(model, config):
        notes.append(
            "With model.balance=null this wrapped mixture trains with no load-balancing loss, so its experts may fall "
            "out of use. A new run or a fork can set model.balance=row."
        )
    if blueprint.quantize and experts_in(model) and not blueprint.quantize.experts:
        notes.append("The experts stay in float. quantize.experts=true rounds them to FP8 too, but is far slower.")
    optimizer = short_name(config["optimizer"])
    transfers = any(map(config["model"].get, ("base_width", "base_layers")))
    if transfers and update_rule(locate(config["optimizer"]["_target_"])) not in ("adam", "muon"):
        notes.append(f"Rates transfer for Adam and Muon. {optimizer} gets Adam's factors, which may not suit it.")
    return notes


def notes_on_passes(tokens: int | None, passes: dict[str, float]) -> list[str]:
    """A length in tokens, such as a recipe's, takes no account of the data's size."""
    return [
        f"train.tokens={tokens} reads {name} {count:,.1f} times, so the model is likely to learn it by heart. "
        f"Give more data, or set train.tokens={int(tokens * MOST_PASSES / count)} or less."
        for name, count in passes.items()
        if tokens and round(count, 1) > MOST_PASSES
    ]


def group_sizes(model: LanguageModel, train: Config) -> dict[str, list[dict[str, Any]]]:
    """The trained parameters that each of `train.param_groups` has, and the ones that each pattern freezes."""
    first, sizes = first_rules(model, train["param_groups"]), Counter[int | None]()
    for weight in model.parameters():
        sizes[first.get(weight)] += weight.numel() * weight.requires_grad
    groups = [rule | {"parameters": sizes[index]} for index, rule in enumerate(train["param_groups"])]
    frozen = {pattern: sum(map(torch.numel, matching(model, pattern, "train.freeze"))) for pattern in train["freeze"]}
    return {
        "param_groups": [*groups, {"match": None, "parameters": sizes[None]}],
        "frozen": [{"match": pattern, "parameters": count} for pattern, count in frozen.items()],
    }
