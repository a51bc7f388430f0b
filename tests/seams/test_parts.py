"""The decoder's parts: choosing them, splitting them, counting them, and what is refused."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import lmexp as api
from lmexp.config import apply_overrides, compose
from lmexp.errors import UserError
from lmexp.models import MLP, Attention, Block, Decoder, generate_text, materialise, meta_parameters, starting_weights
from lmexp.models.splitting import block_plans
from lmexp.parallel.native.refusals import check_tensor_parallel
from lmexp.run import Run
from lmexp.verify.splits import Split
from lmexp.verify.trace import trace
from tests.experiments import SGD, assert_close, assert_identical
from tests.seams import ideas

HERE = str(Path(__file__).parent)
SHAPE = {"vocab_size": 37, "width": 32, "layers": 2, "heads": 4, "kv_heads": 2}


def meta_decoder(**parts):
    with meta_parameters():
        return Decoder(**SHAPE | parts)


def decoder(**parts):
    model = meta_decoder(**parts)
    return materialise(model, starting_weights(model, seed=0))


def run_of(small, *overrides):
    return Run(compose([*small, *overrides], [HERE]))


def test_a_part_is_chosen_inline_or_from_its_group_also_on_a_frozen_config(tmp_path, small):
    for group, text in (("mlp", "_target_: ideas.mlp\npenalty: 2"), ("norm", "_target_: ideas.Tanh")):
        (tmp_path / "model" / group).mkdir(parents=True)
        (tmp_path / "model" / group / "mine.yaml").write_text(text)
    inline = run_of(small, "model.mlp._target_=ideas.mlp", "model.mlp.penalty=2", "model.norm._target_=ideas.Tanh")
    groups, folders = ["model/mlp=mine", "model/norm=mine"], [HERE, str(tmp_path)]
    for config in (compose([*small, *groups], folders), apply_overrides(run_of(small).config, groups, folders)):
        assert Run(config).config["model"] == inline.config["model"]
    assert [type(block.mlp).__name__ for block in inline.model.block_modules()] == ["SparseMLP", "MLP", "SparseMLP"]
    assert not Run(apply_overrides(inline.config, ["model/mlp=builtin", "model/norm=rms"])).model.config.has_parts


class Indexed(MLP):
    def __init__(self, config, layer_index):
        super().__init__(config)
        self.index = layer_index


def test_a_block_that_passes_no_index_on_still_gives_its_parts_theirs():
    model = meta_decoder(block=ideas.ScaledBlock, mlp=Indexed)
    assert [block.mlp.index for block in model.block_modules()] == [0, 1]


class Wider(Decoder):
    def __init__(self, vocab_size: int, **options):
        super().__init__(vocab_size=vocab_size, **options)


def test_a_subclass_of_the_decoder_may_pass_parts_on(small):
    run = run_of(small, f"model._target_={__name__}.Wider", "model.mlp._target_=ideas.mlp")
    assert type(run.model.blocks["0"].mlp).__name__ == "SparseMLP"


class MeanPenalty(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"penalty": hidden.square().mean()}


class TakenName(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"loss": hidden.square().mean(-1)}


class Unnamed(MLP):
    def forward(self, hidden):
        return super().forward(hidden), hidden.square().mean(-1)


class ZLoss(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"z_loss": hidden.square().mean(-1)}


class Detaching(Block):
    def forward(self, hidden, context):
        return super().forward(hidden.detach() if self.config.layer_index == 1 else hidden, context)


class Snapshot(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("first", self.up.weight.detach().clone())


def shared(config):
    return vars(shared).setdefault("mlp", MLP(config))


class Narrow(MLP):
    def forward(self, hidden):
        return super().forward(hidden)[..., :1]


class WrongPlan(MLP):
    def tensor_parallel_plan(self, ranks):
        return {"upp": "column"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.mlp._target_=ideas.mlp model.mlp.penalti=1", "Did you mean model.mlp.penalty"),
        ("model.mlp._target_=ideas.SparseMLP", "model.mlp.penalty is required"),
        ("model.mlp.penalty=1", "model.mlp has no _target_. Choose one with model/mlp=NAME"),
        ("model.mlp=mine", "Choose one with model/mlp=NAME"),
        ("model.norm=batch", "'rms' or 'layer' or a component"),
        ("model/mlp=absent", "model/mlp has no option 'absent'"),
        ("model.mlp._target_=ideas.Smoothed", "must be a torch.nn.Module"),
        (
            f"model.mlp._target_={__name__}.MeanPenalty",
            r"has shape \[\], and must be a tensor of shape \[rows, length\]",
        ),
        (f"model.mlp._target_={__name__}.TakenName", "logs train/loss itself"),
        (f"model.mlp._target_={__name__}.Unnamed", r"or \(output, {name: values}\)"),
        (f"model.mlp._target_={__name__}.ZLoss objective.z_loss=0.1", "both log train/z_loss"),
        (f"model.block._target_={__name__}.Detaching", "Detaching detaches its input"),
        (f"model.mlp._target_={__name__}.Snapshot", "blocks.0.mlp.first is made from a weight"),
        (f"model.mlp._target_={__name__}.shared", "blocks.1.mlp.gate.weight is shared between layers"),
        (f"model.mlp._target_={__name__}.WrongPlan parallel=tp", "WrongPlan marks upp as 'column', and has nothing"),
        (f"model.mlp._target_={__name__}.Narrow", r"Narrow returns shape \[\d+, \d+, 1\], and must keep"),
        (f"model.attention._target_={__name__}.Narrow", r"Narrow.forward must take \(hidden, context\)"),
    ],
)
def test_a_mistake_is_refused_before_launch(small, overrides, message):
    with pytest.raises(UserError, match=message):
        run_of(small, *overrides.split()).check()


class LearnedSlope(MLP):
    """Its gradient would be each rank's part only."""

    def __init__(self, config):
        super().__init__(config)
        self.slope = nn.Parameter(torch.tensor(30.0))

    def forward(self, hidden):
        return self.down(functional.silu(self.slope * self.gate(hidden)) * self.up(hidden))


class DeclaredSlope(LearnedSlope):
    def tensor_parallel_plan(self, ranks):
        return super().tensor_parallel_plan(ranks) | {"slope": "heads"}


class InnerNorm(MLP):
    def forward(self, hidden):
        return self.down(functional.normalize(self.gate(hidden) * self.up(hidden), dim=-1))


class InnerStatistic(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"active": (self.up(hidden) > 0).float().mean(-1)}


class GatedByInput(MLP):
    def forward(self, hidden):
        return self.down(self.gate(hidden) * self.up(hidden) * hidden[..., :1])


class ReadsWeights(MLP):
    def forward(self, hidden):
        return self.down(functional.linear(hidden, self.up.weight))


class ByChunks(MLP):
    def forward(self, hidden):
        return super().forward(hidden.unflatten(1, (-1, 16))).flatten(1, 2)


class InnerNormByChunks(ByChunks, InnerNorm):
    pass


class ByClosure(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.inner = lambda hidden: self.up(hidden).softmax(-1)

    def forward(self, hidden):
        return self.down(self.inner(hidden))


class ScaledOutput(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(config.width))

    def forward(self, hidden):
        return self.scale * super().forward(hidden)


class CancellingSlope(DeclaredSlope):
    """In fp32, much of the slope's gradient is rounding."""

    def forward(self, hidden):
        inner = self.gate(hidden) * self.up(hidden)
        return self.down(inner + self.slope * inner - self.slope * (0.99999 * inner))


class InnerNormInFp32(MLP):
    def forward(self, hidden):
        return self.down(functional.normalize(self.up(hidden.float()), dim=-1))


SPLIT = [MLP, ScaledOutput, DeclaredSlope, ByChunks, CancellingSlope]
WHOLE = [LearnedSlope, InnerNorm, InnerStatistic, GatedByInput, ReadsWeights, InnerNormByChunks, ByClosure]
WHOLE += [InnerNormInFp32]


@pytest.mark.parametrize("mlp", SPLIT + WHOLE)
def test_a_subclass_keeps_its_plan_only_if_the_split_changes_nothing(mlp):
    options = {"mlp": mlp, "bias": True, "qk_norm": True, "dropout": 0.1, "attention_dropout": 0.1, "seq_len": 32}
    model, whole_parts = (
        meta_decoder(**options),
        trace([partial(Decoder, **SHAPE, **options)], 32, True, Split(2)).whole_parts,
    )
    plan, splits = block_plans(model, 2, whole_parts)[model.blocks["1"]], mlp in SPLIT
    assert plan["attention.q"] == "column" and plan["attention.k_norm"] == "heads"
    assert (plan.get("mlp.down") == "row") == splits
    assert [note.split()[0] for note in check_tensor_parallel(model, 2, whole_parts)] == [mlp.__name__] * (not splits)


@pytest.mark.full
def test_a_declared_and_an_undeclared_shared_weight_train_as_in_one_process(lmexp, small):
    (lmexp.folder / "mixed.py").write_text(
        f"from {__name__} import DeclaredSlope, LearnedSlope\n"
        "def mlp(config, layer_index):\n    return (LearnedSlope if layer_index else DeclaredSlope)(config)\n"
    )
    experiment = ["--config-dir", ".", *small, *SGD, "train.steps=3", "model.mlp._target_=mixed.mlp"]
    env = {"PYTHONPATH": str(Path(HERE).parents[1])}
    lmexp(*experiment, "run.dir=one", env=env)
    assert "LearnedSlope runs whole" in lmexp(*experiment, "parallel=tp", "run.dir=tp", env=env).stderr
    assert_close(lmexp.folder / "tp", lmexp.folder / "one", 1e-5)
    assert "ok warning: LearnedSlope runs whole" in lmexp("verify", *experiment, "--only", "tp", env=env).output


def test_generation_needs_no_cache_from_the_part(small):
    model, tokenizer = decoder(attention=ideas.RunningMean, vocab_size=257, init_std=0.5), run_of(small).tokenizer
    nn.init.normal_(model.blocks["0"].attention.value.weight)
    ids = [104, 105]
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert generate_text(model, tokenizer, ids[:2], max_tokens=6, temperature=0) == tokenizer.decode(ids[2:])


LEAKS = [
    ("model.attention._target_=ideas.RunningMean", []),
    ("model.attention._target_=ideas.RunningMean model.attention.careless=true", ["later tokens"]),
    ("model.attention._target_=ideas.SeesOtherDocuments", ["other documents of a row"]),
    ("model.attention._target_=ideas.SeesEverything", ["later tokens", "other documents of a row"]),
]


@pytest.mark.full
@pytest.mark.parametrize(("overrides", "leaks"), LEAKS)
def test_a_leak_fails_verify(lmexp, small, overrides, leaks):
    done = lmexp(
        "verify", "--config-dir", HERE, *small, *overrides.split(), "--only=accumulation", "--json", status=None
    )
    assert (done.status, done.json["ok"], done.json["leaks"]) == (bool(leaks), not leaks, leaks)


def test_another_class_on_a_frozen_config_starts_without_the_last_ones_keys(small):
    frozen = run_of(small, "model.mlp._target_=ideas.mlp").config
    changed = apply_overrides(frozen, ["objective._target_=ideas.Smoothed", f"model.mlp._target_={__name__}.Indexed"])
    assert Run(changed).config["objective"] == {"_target_": "ideas.Smoothed"}
    assert apply_overrides(frozen, ["model.mlp._target_=ideas.mlp"])["model"] == frozen["model"]


class Recurrent(nn.GRU):
    def __init__(self, config):
        super().__init__(config.width, config.width, batch_first=True)

    def forward(self, hidden, context):
        return super().forward(hidden)[0]


@pytest.mark.full
def test_a_recurrent_layer_trains(lmexp, small):
    experiment = [
        *small,
        *SGD,
        "train.steps=2",
        "data.isolate_documents=false",
        f"model.attention._target_={__name__}.Recurrent",
    ]
    lmexp(*experiment, "run.dir=one")
    for name, layout in (("fsdp", ["parallel=fsdp"]), ("zero3", ["parallel=deepspeed", "parallel.zero_stage=3"])):
        lmexp(*experiment, *layout, f"run.dir={name}")
        assert_close(lmexp.folder / name, lmexp.folder / "one", 1e-5)


class Same(Attention):
    pass


@pytest.mark.full
def test_an_unchanged_subclass_repeats_the_baseline_bit_for_bit(tmp_path, small):
    for name, parts in (("plain", []), ("own", [f"model.attention._target_={__name__}.Same"])):
        api.train(*small, *parts, "model.zero_init_outputs=true", "train.steps=3", f"run.dir={tmp_path / name}")
    assert_identical(tmp_path / "own", tmp_path / "plain")


@pytest.mark.full
def test_an_export_with_parts_loads_from_its_own_code(lmexp, small):
    parts = ["model.mlp._target_=ideas.mlp", "model.norm._target_=ideas.Tanh"]
    (lmexp.folder / "unexported.py").write_text("from lmexp.objectives import CrossEntropy as Loss")
    parts += ["--config-dir", ".", "objective._target_=unexported.Loss"]
    lmexp("--config-dir", HERE, *small, *parts, "train.steps=2", "run.dir=run")
    exported = lmexp("export", "run", "out")
    assert "lmexp's own format" in exported.stdout and not exported.stderr
    assert "which is code" in lmexp("generate", "out", status=2).stderr
    ours, theirs = (
        api.load(lmexp.folder / "out", config_dir=lmexp.folder / "out" / "code")[0],
        api.load(lmexp.folder / "run")[0],
    )
    assert ours(torch.arange(9)[None]).equal(theirs(torch.arange(9)[None]))


@pytest.mark.full
def test_a_sweep_over_a_part_runs_with_several_threads_and_is_named_by_the_option(lmexp, small):
    (lmexp.folder / "model" / "mlp").mkdir(parents=True)
    (lmexp.folder / "model" / "mlp" / "same.yaml").write_text("_target_: lmexp.models.MLP")
    sweep = ["-m", "--config-dir", ".", *small, "model.width=256", "train.steps=2", "model/mlp=builtin,same"]
    table = lmexp.spawn(*sweep, "run.dir=sweep", env={"OMP_NUM_THREADS": "2"}).wait().stdout
    assert sorted(each.name for each in (lmexp.folder / "sweep").glob("m*")) == ["model.mlp=builtin", "model.mlp=same"]
    assert "_target_" not in table and "without these keys" not in table
