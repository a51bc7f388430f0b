"""A user's class is as good as a built-in one: it gets the KV cache and every layout, and its parameters train."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import lmexp as api
from lmexp.config import compose
from lmexp.data.order import row_at
from lmexp.models import MLP, Attention, Block, Experts, MoE, generate_texts
from lmexp.objectives import Objective
from lmexp.parallel.boundary import boundaries
from lmexp.run import Run
from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import Command, read_checkpoint, read_metrics
from tests.models.helpers import Numbers, assert_generates_as_without_a_cache, decoder
from tests.seams import ideas


class NarrowValues(nn.Module):
    """From scratch: two calls of `attend`, one key head, and values of another size."""

    def __init__(self, config):
        super().__init__()
        self.sizes = config.head_size, config.head_size, 3
        self.q, self.k = nn.Linear(config.width, config.query_width), nn.Linear(config.width, config.head_size)
        self.v, self.out = nn.Linear(config.width, 3), nn.Linear(3 * config.heads, config.width)

    def forward(self, hidden, context):
        layers = zip((self.q, self.k, self.v), self.sizes, strict=True)
        q, k, v = (layer(hidden).unflatten(-1, (-1, size)).transpose(1, 2) for layer, size in layers)
        q, k = context.rotate(q), context.rotate(k)
        mixed = context.attend(q, k, v, scale=2.0) - 0.5 * context.attend(-q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Looped(Block):
    def forward(self, hidden, context):
        return super().forward(super().forward(hidden, context), context)


class OwnRouter(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.scores, self.experts = nn.Linear(config.width, 4), Experts(config, count=4, top_k=2)

    def forward(self, hidden):
        weights, chosen = self.scores(hidden).sigmoid().topk(2)
        return (weights[..., None] * self.experts.outputs_of(hidden, chosen)).sum(-2)


class ByLength(Attention):
    def qkv(self, hidden, context):
        q, k, v = super().qkv(hidden, context)
        return q * torch.arange(1, q.size(2) + 1).log()[:, None], k, v


class FarShift(MLP):
    def forward(self, hidden):
        return super().forward(hidden + functional.pad(hidden, (0, 0, 10, 0))[:, :-10])


class Sinks(Attention):
    def attend(self, hidden, context):
        q, k, v = (functional.pad(each, (0, 0, 1, 0), value=0.5) for each in self.qkv(hidden, context))
        return context.attend(q, k, v)[:, :, 1:].transpose(1, 2).flatten(2)


def same(kind):
    return type("Same", (kind,), {})


CACHED = {
    **{kind.__name__: {key: same(kind)} for key, kind in (("mlp", MLP), ("attention", Attention), ("block", Block))},
    "MoE": {"mlp": same(MoE)},
    "ideas": {"attention": ideas.GatedAttention, "mlp": ideas.mlp, "block": ideas.ScaledBlock, "norm": ideas.Tanh},
    "narrow values": {"attention": NarrowValues, "block": Looped, "sliding_window": 4, "mlp": OwnRouter},
}
WHOLE = {
    "running mean": {"attention": ideas.RunningMean},
    "by length": {"attention": ByLength},
    "far shift": {"mlp": FarShift},
    "sinks": {"attention": Sinks},
}


@pytest.mark.parametrize("name", CACHED | WHOLE)
def test_a_part_has_the_kv_cache_if_it_reaches_other_tokens_only_through_attend(name):
    model, lengths = decoder(**(CACHED | WHOLE)[name]), []
    assert_generates_as_without_a_cache(model, model)
    features = model.head.features
    model.head.features = lambda hidden, context: lengths.append(hidden.size(1)) or features(hidden, context)
    generate_texts(model, Numbers(), [list(range(9))], max_tokens=5)
    assert lengths[-4:] == ([1] * 4 if name in CACHED else [10, 11, 12, 13])


def test_a_model_with_parts_can_be_pickled():
    model, ids = decoder(**CACHED["ideas"]), torch.arange(8)[None]
    assert pickle.loads(pickle.dumps(model))(ids).equal(model(ids))


class Popped(Block):
    def forward(self, hidden, context):
        if self.config.layer_index:
            return super().forward(
                hidden + context.carry.pop("skip") + context.carry.pop("sum").to(hidden.dtype), context
            )
        context.carry |= {"skip": hidden, "sum": 1001 + 0 * hidden[..., :1].float()}
        return super().forward(hidden, context)


def test_a_stage_sends_what_a_later_block_takes_out_and_keeps_its_dtype(small):
    run = Run(compose([*small, "model.layers=2", f"model.block._target_={__name__}.Popped"]))
    _, boundary, _ = boundaries(run.model, run.spec.findings.carried, [range(1), range(1, 2)], torch.bfloat16)
    hidden = torch.randn(2, 4, 32).bfloat16()
    sent = hidden, {"skip": -hidden, "sum": torch.full((2, 4, 1), 1001.0)}
    torch.testing.assert_close(boundary.unpacked(boundary.packed(*sent)), sent, rtol=0, atol=0)


class Probed(Objective, nn.Module):
    """It has a parameter inside its function of the logits, a layer on whole rows, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.temperature, self.probe = nn.Parameter(torch.tensor(1.5)), nn.Linear(32, 2)
        self.frozen = nn.Sequential(nn.Linear(2, 1), nn.Dropout()).requires_grad_(False).eval()

    def losses(self, logits):
        def tempered(logits, targets):
            return {"loss": functional.cross_entropy(logits / self.temperature, targets, reduction="none")}

        later = functional.pad(logits.targets, (-1, 1), value=-100)
        error = (self.frozen(self.probe(logits.features))[..., 0] - later % 3).square() * (later >= 0)
        return {"loss": logits.map(tempered)["loss"] + error, "error": error}


@pytest.fixture(scope="module")
def experiment(small):
    own = {"objective": "Probed", "model.attention": "NarrowValues", "model.mlp": "OwnRouter"}
    own = [f"{key}._target_={__name__}.{name}" for key, name in own.items()]
    return [
        *small,
        *SGD,
        *own,
        "train.steps=3",
        "train.ema_decay=0.5",
        "monitor=samples",
        "monitor.samples.max_tokens=4",
    ]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("one_process"))
    lmexp(*experiment, "run.dir=run")
    return lmexp.folder / "run"


@pytest.mark.full
def test_an_objectives_parameters_take_the_step_that_plain_torch_gives_them(tmp_path, experiment):
    plain = ["schedule=constant", "schedule.warmup_steps=0", "optimizer.momentum=0", "train.clip_norm=0"]
    start = api.train(*experiment, "optimizer.lr=0", "train.steps=1", f"run.dir={tmp_path / 'start'}").path
    stepped = api.train(
        *experiment, *plain, "optimizer.weight_decay=0", "train.steps=1", f"run.dir={tmp_path / 'step'}"
    )
    run, model, before = Run(compose(experiment)), api.load(start)[0], read_checkpoint(start, "model/objective.")
    assert before.keys() == {"temperature", "probe.weight", "probe.bias"} and before["temperature"] == 1.5
    assert before["probe.weight"].std().item() == pytest.approx(0.02, rel=0.3)

    rows = [row_at(run.dataset.train, count, seed=0) for count in range(8)]
    ids, targets, positions = (torch.stack([torch.tensor(row[column]) for row in rows]) for column in range(3))
    objective, features = run.objective, []
    objective.load_state_dict(before, strict=False)
    model.head.norm.register_forward_hook(lambda layer, inputs, output: features.append(output))
    loss = functional.cross_entropy((model(ids, positions) / objective.temperature).mT, targets, reduction="sum")
    guesses, later = objective.frozen(objective.probe(features[0]))[:, :-1, 0], targets[:, 1:]
    ((loss + (guesses - later % 3)[later >= 0].square().sum()) / (targets >= 0).sum()).backward()
    for name, weight in read_checkpoint(stepped.path, "model/objective.").items():
        torch.testing.assert_close(weight, before[name] - 0.3 * objective.get_parameter(name).grad)


LAYOUTS = {
    "cp": "parallel=fsdp parallel.cp=2 train.activation_checkpointing=true",
    "pipeline": "parallel=pipeline",
    "zero3": "parallel=deepspeed parallel.zero_stage=3",
    "tp": "parallel=tp",
    "ep": "parallel=ddp parallel.ep=2",
    "deepspeed_pipeline": "parallel=deepspeed_pipeline",
}


@pytest.mark.full
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_equals_one_process(lmexp, experiment, one_process, name):
    lmexp(*experiment, *LAYOUTS[name].split(), "train.micro_batch_size=2", "run.dir=run")
    assert_close(lmexp.folder / "run", one_process, 1e-5)
    ours, theirs = (read_metrics(run, "train/error") for run in (lmexp.folder / "run", one_process))
    assert ours == pytest.approx(theirs, rel=1e-5) and len(ours) > 0
    assert read_metrics(lmexp.folder / "run", "samples/0") == read_metrics(one_process, "samples/0") != []


@pytest.mark.full
def test_they_resume_and_stay_out_of_the_model(tmp_path, small, experiment, one_process):
    half = api.train(*experiment, "train.stop_at=1", f"run.dir={tmp_path / 'run'}")
    assert_identical(api.resume(half.path).path, one_process)
    fork = api.fork(one_process, "objective=cross_entropy", "train.steps=4", f"run.dir={tmp_path / 'fork'}")
    assert not any("objective." in name for name in read_checkpoint(fork.path, ""))
    again = api.fork(
        fork.path, f"objective._target_={__name__}.Probed", "train.steps=5", f"run.dir={tmp_path / 'again'}"
    )
    assert read_checkpoint(again.path)["objective.temperature"].item() == pytest.approx(1.5, abs=0.1)
    assert api.evaluate(one_process)["val/loss"] == pytest.approx(read_metrics(one_process, "val/loss")[-1])


@pytest.mark.full
def test_they_train_beside_an_adapter(lmexp, small):
    command = [*small, *SGD, f"objective._target_={__name__}.Probed", "adapter=lora", "train.steps=2"]
    lmexp(*command, "run.dir=whole")
    lmexp(*command, "train.stop_at=1", "run.dir=run")
    lmexp("resume", "run")
    assert_identical(lmexp.folder / "run", lmexp.folder / "whole")
    assert read_checkpoint(lmexp.folder / "run")["objective.temperature"] != 1.5
    lmexp("export", "run", "merged")
