"""Optimizers from PyPI, and odd ones, under each layout and against a plain torch loop."""

from collections import deque
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_optimizer import SOAP, Prodigy
from schedulefree import AdamWScheduleFree

from lmexp import load
from lmexp.models import MoE, materialise
from lmexp.optim import SGD, AdamW, Muon
from lmexp.optim.groups import named_groups, optimizer_for
from lmexp.optim.whole import Trial
from lmexp.parallel import DeepSpeed, Mesh
from tests.experiments import assert_identical
from tests.harness import ROOT, on_ranks, read_checkpoint, read_metrics
from tests.parallel.deepspeed.training import Experiment, train, train_plainly

IDEAS = ("--config-dir", ROOT / "multirun_examples" / "ideas")
STEPS = range(1, 6)
LAYOUTS = {
    "ddp": Mesh,
    "fsdp": partial(Mesh, zero_stage=3),
    "tp": partial(Mesh, tp=2),
    "cp": partial(Mesh, cp=2),
    "pipeline": partial(Mesh, stages=2),
    "tp_fsdp": partial(Mesh, zero_stage=3, tp=2),
    "pipeline_fsdp": partial(Mesh, zero_stage=3, stages=2),
    "ep_fsdp": partial(Mesh, zero_stage=3, ep=2),
    "zero3": partial(DeepSpeed, 3),
}


class Memory:
    def __init__(self):
        self.gradients = deque(maxlen=2)


class Hoarder(torch.optim.Optimizer):
    """Steps along its last gradients, and keeps something in every place that it can."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.3})
        self.state["calls"] = self.steps = 0
        for group in self.param_groups:
            group["count"] = torch.zeros(())

    def direction(self, gradient, state):
        assert type(gradient) is torch.Tensor
        rows = gradient.view(len(gradient), -1)
        state["grams"] = [state.get("grams", [0])[0] + rows @ rows.T, {"rows": len(rows)}]
        return gradient / (1 + torch.linalg.matrix_norm(state["grams"][0], 2))

    @torch.no_grad()
    def step(self):
        self.state["calls"] += 1
        self.steps += 1
        for group in self.param_groups:
            group["count"] += 1
            rate = group["lr"] * (1 + 1 / (self.state["calls"] + self.steps) + 1 / float(self.param_groups[0]["count"]))
            for weight in group["params"]:
                memory = self.state[weight].setdefault("memory", Memory())
                memory.gradients.append(self.direction(weight.grad, self.state[weight]))
                weight.sub_(sum(memory.gradients), alpha=rate)


class ElementwiseHoarder(Hoarder):
    elementwise = True

    def direction(self, gradient, state):
        return gradient.clone()


class OnlyDTensors(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                assert weight.grad.to_local() is not None
        super().step()


class Talks(torch.optim.SGD):
    def step(self):
        if dist.is_initialized():
            for _ in (weight for group in self.param_groups for weight in group["params"]):
                dist.all_reduce(torch.zeros(1))
        super().step()


def whole_and_resumed(names, experiment, folder):
    """Each layout also resumes what the one before it saved."""
    results = {}
    for name in names:
        train(LAYOUTS[name](), experiment, STEPS[:3], folder / name)
    for before, name in zip(names[-1:] + names, names, strict=False):
        run = partial(train, LAYOUTS[name](), experiment)
        results[name] = [run(STEPS, folder / f"{name}_whole")]
        results[name] += [run(STEPS[3:], folder / f"{name}_from_{each}", folder / each) for each in (name, before)]
    return results


def weights_of(trained):
    return {name: value for name, value in trained.state.items() if name.startswith("model/")}


@pytest.mark.full
@pytest.mark.parametrize(
    ("ranks", "experiment", "names"),
    [
        (2, Experiment(partial(Hoarder)), ["fsdp", "pipeline"]),
        (2, Experiment(partial(Hoarder)), ["ddp", "tp"]),
        (2, Experiment(partial(ElementwiseHoarder)), ["fsdp", "zero3"]),
        (2, Experiment(partial(Prodigy, d0=1e-3, eps=1e-3)), ["fsdp", "cp"]),
        (4, Experiment(partial(Hoarder)), ["tp_fsdp", "pipeline_fsdp"]),
    ],
    ids=["whole", "whole_others", "elementwise", "coupled", "four_ranks"],
)
def test_layouts_equal_plain_torch_and_resume_each_other(tmp_path, ranks, experiment, names):
    expected = weights_of(train_plainly(experiment, STEPS))
    for whole, resumed, moved in on_ranks(ranks, whole_and_resumed, names, experiment, tmp_path)[0].values():
        torch.testing.assert_close(weights_of(whole), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(weights_of(moved), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)


def under_fsdp(folder):
    kinds = (torch.optim.SGD, OnlyDTensors, Talks)
    trained = [
        train(LAYOUTS["fsdp"](), Experiment(partial(kind, lr=0.3)), STEPS, folder / kind.__name__) for kind in kinds
    ]
    spec, layout = Experiment(partial(SOAP)).spec(), LAYOUTS["fsdp"]()
    groups = layout.start(spec, layout.arrange(spec, 2), None).optimizer.param_groups
    return trained, {
        name: each.numel() for group in groups for name, each in zip(group["param_names"], group["params"], strict=True)
    }


@pytest.mark.full
def test_ranks_share_the_work_unless_the_optimizer_was_written_for_shards(tmp_path):
    ((plain, *others), first), (_, second) = on_ranks(2, under_fsdp, tmp_path)
    for other in others:
        torch.testing.assert_close(weights_of(other), weights_of(plain), atol=0, rtol=0)
    assert first | second == {name: each.numel() for name, each in Experiment().model().named_parameters()}
    assert first.keys().isdisjoint(second) and 0.7 < sum(first.values()) / sum(second.values()) < 1.4


def with_experts(experiment, folder):
    return [
        train(layout(), experiment, STEPS, folder / name)
        for name, layout in LAYOUTS.items()
        if name in ("ddp", "ep_fsdp")
    ]


@pytest.mark.full
def test_experts_are_whole_too(tmp_path):
    experiment = Experiment(partial(Hoarder), shape={"mlp": partial(MoE, experts=4)})
    together, apart = on_ranks(2, with_experts, experiment, tmp_path)[0]
    torch.testing.assert_close(weights_of(apart), weights_of(together), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "couples"), [(SOAP, False), (AdamWScheduleFree, False), (Prodigy, True)])
def test_a_trial_finds_whether_parameters_can_be_updated_apart(kind, couples):
    model = Experiment().model()
    trial = Trial(partial(kind), model, named_groups(model), torch.device("cpu"))
    assert trial.takes_plain_tensors and (trial.couples, trial.divides) == (couples, not couples)


@pytest.mark.parametrize(("kind", "rate"), [(Muon, 3e-3), (SOAP, 0.01), (SGD, 0.01)])
def test_a_group_may_choose_adamw(kind, rate):
    spec = Experiment().spec()
    model = materialise(spec.model, spec.initial_weight)
    groups = named_groups(model, rules=[{"match": "*.mlp.up.*", "optimizer": "adamw", "lr_scale": 2}])
    optimizer = optimizer_for(dict(model.named_parameters()), groups, partial(kind, lr=0.01, weight_decay=0.0))
    chosen = model.get_parameter("blocks.1.mlp.up.weight")
    alone = torch.nn.Parameter(chosen.detach().clone())
    adamw = AdamW([alone], lr=2 * rate, weight_decay=0)
    for _ in range(3):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        alone.grad = chosen.grad.clone()
        optimizer.step()
        adamw.step()
    torch.testing.assert_close(chosen, alone)
    assert "exp_avg_sq" in optimizer.state[chosen]


@pytest.mark.full
def test_soap_resumes_bit_for_bit_under_fsdp(lmexp, small):
    groups = "train.param_groups=[{match:embedding.*,optimizer:adamw}]"
    run = (
        *IDEAS,
        *small,
        "optimizer=soap",
        "optimizer.precondition_frequency=2",
        groups,
        "parallel=fsdp",
        "train.steps=6",
    )
    lmexp(*run, "run.dir=whole")
    lmexp(*run, "run.dir=stopped", "train.stop_at=3")
    lmexp(*run, "run.dir=stopped")
    assert_identical(lmexp.folder / "stopped", lmexp.folder / "whole")


@pytest.mark.full
def test_schedule_free_is_read_at_its_eval_weights_and_resumes_at_its_own(lmexp, small):
    run = (*IDEAS, *small, "optimizer=schedule_free", "schedule=constant", "parallel=fsdp", "train.steps=6")
    lmexp(*run, "run.dir=whole")
    lmexp(*run, "run.dir=stopped", "train.stop_at=3")
    lmexp(*run, "run.dir=stopped")
    whole = lmexp.folder / "whole"
    assert_identical(lmexp.folder / "stopped", whole)
    # The paper's y = (1 - β) z + β x, solved for x.
    state, loaded = read_checkpoint(whole, "optimizer/"), dict(load(whole)[0].named_parameters())
    for name, weight in loaded.items():
        y, z = state[f"training_weights/{name}"], state[f"{name}/z"]
        torch.testing.assert_close(weight.detach(), (y - 0.1 * z) / 0.9, atol=1e-6, rtol=0)
        assert not torch.allclose(weight, y, atol=1e-5, rtol=0)
    scored = lmexp("eval", whole, "--json").json
    assert scored["val/loss"] == pytest.approx(read_metrics(whole, "val/loss")[-1], rel=1e-6)


@pytest.mark.full
def test_a_pipeline_refuses_an_optimizer_that_couples_its_parameters(lmexp, small):
    (lmexp.folder / "optimizer").mkdir()
    (lmexp.folder / "optimizer" / "prodigy.yaml").write_text("_target_: pytorch_optimizer.Prodigy\n")
    done = lmexp("--config-dir", ".", *small, "optimizer=prodigy", "parallel=pipeline", status=2)
    assert "from the gradients of the others" in done.output
