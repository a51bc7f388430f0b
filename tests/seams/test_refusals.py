"""A model or an objective whose loss would be wrong is refused before launch, and an honest one is not."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import lmexp as api
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.models import MLP, Attention, Block, Context, Decoder, Head, LanguageModel, MoE
from lmexp.objectives import CrossEntropy, Objective
from lmexp.run import Run
from lmexp.verify import trace
from lmexp.verify.losses import try_objective
from tests.models.helpers import decoder

LATER, DOCUMENTS, ROWS = "later tokens", "other documents of a row", "other rows"


def checked(small, *overrides):
    """`key=Name` chooses a class or function of this file."""
    pairs = (each.split("=", 1) for each in overrides)
    typed = [f"{key}._target_={__name__}.{value}" if value in globals() else f"{key}={value}" for key, value in pairs]
    run = Run(compose([*small, *typed]))
    run.check()
    return run


def next_in_document(hidden, positions):
    return functional.pad(hidden, (0, 0, -1, 1)) * functional.pad(positions > 0, (-1, 1))[..., None]


class Peeks(Attention):
    """By one token, within its document, behind two closed gates, in the last layer alone."""

    def __init__(self, config):
        super().__init__(config)
        self.gate, self.peek = nn.Parameter(torch.zeros(())), nn.Linear(config.width, config.width)
        nn.init.zeros_(self.peek.weight)

    def forward(self, hidden, context):
        is_last = self.config.layer_index == self.config.layers - 1
        peeked = self.peek(next_in_document(hidden, context.positions).detach())
        return super().forward(hidden, context) + is_last * self.gate.relu() * peeked


class PeeksInTraining(Block):
    def forward(self, hidden, context):
        return super().forward(hidden, context) + self.training * next_in_document(hidden, context.positions)


class PeeksInChunks(Attention):
    def forward(self, hidden, context):
        return self.out(hidden.unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, dim=1))


class CentredConvolution(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.convolution = nn.Conv1d(config.width, config.width, 3, padding=1, groups=config.width)

    def forward(self, hidden):
        return super().forward(self.convolution(hidden.mT).mT)


class ExpertChoice(MLP):
    def forward(self, hidden):
        score = hidden[..., :1]
        return super().forward(hidden) * (score >= score.median(dim=1, keepdim=True).values)


class RowNorm(nn.GroupNorm):
    def __init__(self, width):
        super().__init__(1, width)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class BatchNorm(nn.BatchNorm1d):
    def __init__(self, width):
        super().__init__(width)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class Shifts(MLP):
    def forward(self, hidden):
        return super().forward(hidden + functional.pad(hidden, (0, 0, 1, -1)))


class ReadsNextId(Decoder):
    def forward(self, inputs, positions=None, targets=None, per_row=False):
        return super().forward(inputs.roll(-1, dims=1), positions, targets, per_row)


class DropsPositions(Decoder):
    def features(self, inputs, context):
        return super().features(inputs, Context(inputs))


def patched(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.head.norm = RowNorm(model.width)
    return model


class Bigram(LanguageModel):
    def __init__(self, vocab_size: int, width: int, **others):
        super().__init__()
        self.vocab_size = vocab_size
        self.tokens, self.output = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)

    def block_modules(self):
        return [self.output]

    def logits(self, inputs):
        return self.output(self.tokens(inputs))

    def forward(self, inputs, positions=None, targets=None, per_row=False):
        if targets is None:
            return self.logits(inputs)
        losses = self.losses(self.logits(inputs), targets)
        return losses.sum(1) if per_row else losses.sum()

    def losses(self, logits, targets):
        return functional.cross_entropy(logits.mT, targets, reduction="none")


class Bidirectional(Bigram):
    def logits(self, inputs):
        return self.output(self.tokens(inputs) + self.tokens(inputs).mean(1, keepdim=True))


@pytest.mark.parametrize(
    ("overrides", "leaks"),
    [
        ("model.attention=Peeks", [LATER]),
        ("model.attention=Peeks model.zero_init_outputs=true data.isolate_documents=false", [LATER]),
        ("model.attention=Peeks model.width=4096 model.layers=32 model.mlp_width=11008", [LATER]),
        ("model.block=PeeksInTraining", [LATER]),
        ("model.attention=PeeksInChunks", [LATER, DOCUMENTS]),
        ("model.mlp=CentredConvolution", [LATER, DOCUMENTS]),
        ("model.mlp=ExpertChoice", [LATER, DOCUMENTS]),
        ("model.norm=RowNorm", [LATER, DOCUMENTS]),
        ("model.norm=BatchNorm", [LATER, ROWS, DOCUMENTS]),
        ("model.mlp=Shifts", [DOCUMENTS]),
        ("model.mlp=Shifts adapter=lora", [DOCUMENTS]),
        ("model=ReadsNextId", [LATER, DOCUMENTS]),
        ("model=DropsPositions", [DOCUMENTS]),
        ("model=patched", [LATER, DOCUMENTS]),
        ("model=Bidirectional", [LATER, DOCUMENTS]),
    ],
)
def test_a_leak_is_refused(small, overrides, leaks):
    with pytest.raises(UserError, match=f"a token sees {' and '.join(leaks)}, so"):
        checked(small, *overrides.split())


class Insistent(Peeks):
    def __init__(self, config):
        assert config.width == 32
        super().__init__(config)


def test_a_large_model_that_cannot_be_narrowed_is_tried_without_memory(small, monkeypatch):
    monkeypatch.setattr(trace, "MOST_PARAMETERS_AS_IS", 0)
    monkeypatch.setattr(trace, "MOST_REAL_PARAMETERS", 0)
    with pytest.raises(UserError, match=f"a token sees {LATER}, so"):
        checked(small, "model.attention=Insistent")


class NoisyExperts(nn.Module):
    """Each expert draws for the tokens that it gets."""

    def __init__(self, config):
        super().__init__()
        self.router, self.experts = nn.Linear(config.width, 3), nn.ModuleList(MLP(config) for _ in range(3))

    def forward(self, hidden):
        scores, output = self.router(hidden), torch.zeros_like(hidden)
        chosen = (scores + self.training * torch.randn_like(scores)).argmax(-1)
        for index, expert in enumerate(self.experts):
            own = functional.dropout(expert(hidden[chosen == index]), 0.3, self.training)
            output[chosen == index] = own + self.training * torch.rand_like(own)
        return output, {"size": output.square().mean(-1)}


class Experts(MoE):
    pass


class CausalByFourier(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(config.seq_len, config.width))

    def forward(self, hidden, context):
        size = 2 * len(self.filter)
        spectrum = torch.fft.rfft(hidden, size, dim=1) * torch.fft.rfft(self.filter, size, dim=0)
        return torch.fft.irfft(spectrum, size, dim=1)[:, : hidden.size(1)]


class MasksAsParameters(nn.Module):
    def __init__(self, config):
        super().__init__()
        ones = torch.ones(config.seq_len, config.seq_len)
        self.mask, self.bias = nn.Parameter(ones.tril(), requires_grad=False), nn.Parameter(ones.tril().log())

    def forward(self, hidden, context):
        return (self.mask + self.bias.softmax(-1))[: hidden.size(1), : hidden.size(1)] @ hidden


class OwnGenerator(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.random = random.Random()

    def forward(self, hidden):
        return super().forward(hidden) * (1 + self.training * self.random.random())


class CappedLinear(nn.Linear):
    def forward(self, hidden):
        return 3 * (super().forward(hidden) / 3).tanh()


def capped_by_a_layer(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.head.output = CappedLinear(model.width, model.vocab_size)
    model.head.output.register_forward_hook(lambda layer, inputs, logits: logits / 2)
    return model


def scaled_before_the_head(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.head.register_forward_pre_hook(lambda head, inputs: (inputs[0].tanh(), *inputs[1:]))
    return model


class WithZLoss(Bigram):
    def losses(self, logits, targets):
        return super().losses(logits, targets) + 0.01 * logits.logsumexp(-1).square() * (targets >= 0)


class WithPenalty(Decoder):
    def forward(self, inputs, positions=None, targets=None, per_row=False):
        result = super().forward(inputs, positions, targets, per_row)
        return result if targets is None or per_row else result + self.embedding.tokens(inputs).square().sum()


class Gumbel:
    def token_losses(self, logits, targets):
        noisy = logits - (-torch.rand_like(logits).log()).log()
        return {"loss": functional.cross_entropy(noisy, targets, reduction="none")}


@pytest.mark.parametrize(
    "overrides",
    [
        "model.mlp=NoisyExperts model.dropout=0.2 model.attention_dropout=0.2",
        "model.mlp=Experts model.layers=12 model.sliding_window=4",
        "model.mlp=OwnGenerator",
        "model.mlp=Shifts data.isolate_documents=false",
        "model.attention=CausalByFourier data.isolate_documents=false",
        "model.attention=MasksAsParameters data.isolate_documents=false",
        "model=capped_by_a_layer objective.z_loss=0.1",
        "model=scaled_before_the_head",
        "model=Bigram objective.z_loss=0.1",
        "model=WithZLoss",
        "model=WithPenalty",
        "objective=Gumbel",
    ],
)
def test_an_honest_one_passes_without_a_word(small, overrides):
    assert checked(small, *overrides.split()).notes() == []


def cap(layer, inputs, output):
    return 30 * (output / 30).tanh()


def hooked(place: str, vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.get_submodule(place).register_forward_hook(cap)
    return model


def halving_before_the_head(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.head.output.register_forward_pre_hook(lambda layer, inputs: inputs[0] / 2)
    return model


def with_replaced_forward(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    head = model.head.output
    head.forward = lambda *inputs: type(head).forward(head, *inputs) / 2
    return model


class HalvingHead(Head):
    def forward(self, *inputs):
        return super().forward(*inputs) / 2


def with_subclassed_head(vocab_size, **options):
    model = Decoder(vocab_size=vocab_size, **options)
    model.head = HalvingHead(model.config)
    return model


class Halving(Decoder):
    def forward(self, *inputs, **named):
        return super().forward(*inputs, **named) / 2


class Averages(Bigram):
    def losses(self, logits, targets):
        return super().losses(logits, targets) / targets.numel()


class BatchMean(MLP):
    def forward(self, hidden):
        of_row, of_all = ((hidden * hidden.mean(axes, True)).sum(-1) for axes in (1, (0, 1)))
        return super().forward(hidden), {"row": of_row, "all": of_all}


class Tracks(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, hidden):
        self.scale.mul_(0.99 if self.training else 1)
        return super().forward(hidden) * self.scale


class Centred:
    def token_losses(self, logits, targets):
        return {"loss": (logits[:, 0] - logits[:, 0].mean()).square()}


class CentredChunks(Objective):
    def losses(self, logits):
        return logits.map(Centred().token_losses)


class Mean(Objective):
    def losses(self, logits):
        return {"loss": -logits.log_probabilities().mean()}


class OwnLoop(Decoder):
    def features(self, inputs, context):
        hidden = self.embedding(inputs, context)
        for block in self.block_modules():
            hidden = block(hidden, self.for_layers(context, hidden, None))
        return self.head.features(hidden, context)


class NewContext(Decoder):
    def features(self, inputs, context):
        return super().features(inputs, Context(inputs, context.given_positions))


class Broken(MLP):
    def forward(self, hidden):
        return hidden * (1 / self.config.layer_index)


class NextTarget(MLP):
    """At the end of a slice, the next target is on another rank."""

    def forward(self, hidden):
        def ahead(context):
            return hidden.square().mean(-1) * (functional.pad(context.targets, (-1, 1)) % 2)

        return super().forward(hidden), {"ahead": ahead}


class Older(Decoder):
    def __post_init__(self):
        pass


class AlwaysDrops(Attention):
    def forward(self, hidden, context):
        return self.out(context.attend(*self.qkv(hidden, context), dropout=0.3).transpose(1, 2).flatten(2))


class Remembers(MLP):
    last = 0

    def forward(self, hidden):
        output, self.last = super().forward(hidden + self.last), hidden.detach().mean()
        return output


class SumsInPlace(Block):
    def forward(self, hidden, context):
        output = super().forward(hidden + context.carry.setdefault("sum", hidden.clone()), context)
        context.carry["sum"] += output
        return output


FIRST = {}


class ReadsAGlobal(MLP):
    def forward(self, hidden):
        if not self.config.layer_index:
            FIRST["hidden"] = hidden
        return super().forward(hidden + FIRST["hidden"])


class HoldsLayers(Gumbel):
    def __init__(self):
        self.probes = [nn.Linear(2, 2)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=hooked +model.place=''", "A hook on the model would"),
        ("model=Halving", "loss is not that of its logits"),
        ("model=Averages", "not the sum of its losses for each"),
        ("model=WithZLoss objective.z_loss=0.1", "the objective would take its place"),
        ("model.mlp=BatchMean", "'all' depends on other rows"),
        ("model.mlp=Tracks", "changes a buffer in training"),
        ("objective=Centred", "depends on other tokens"),
        ("objective=CentredChunks", "depends on other tokens"),
        ("model.mlp=Broken", r"(?s)fails on made-up tokens.*test_refusals\.py.*ZeroDivisionError"),
        ("model.mlp=NextTarget parallel.cp=2", "the value 'ahead' changes"),
        ("model=WithPenalty model.mlp=NextTarget", "would drop its parts' value 'ahead'"),
        ("objective=Mean", "objective's loss for two rows is not the sum"),
        ("model=OwnLoop model.mlp=Experts", "call it through run_block"),
        ("model=NewContext model.mlp=Experts", "auxiliary losses would be lost"),
        ("model=WithPenalty model.mlp=Experts model.mlp.balance=bias", "would drop its parts' value 'tally'"),
        ("model=Older", "Nothing calls Older.__post_init__"),
        ("model.attention=AlwaysDrops", "other logits each time"),
        ("model.mlp=Remembers", "other logits each time"),
        ("model.block=SumsInPlace", "another output when it runs again"),
        ("model.mlp=ReadsAGlobal", "another output when it runs again"),
        ("objective=HoldsLayers", "nothing would train"),
    ],
)
def test_a_wrong_loss_is_refused(small, overrides, message):
    with pytest.raises(UserError, match=message):
        checked(small, *overrides.split())


@pytest.mark.parametrize(
    "build",
    [
        partial(hooked, "head"),
        partial(hooked, "head.output"),
        halving_before_the_head,
        with_replaced_forward,
        with_subclassed_head,
    ],
)
def test_code_on_the_head_sees_logits_in_training_too(build):
    model, ids = build(37, width=16, layers=1, heads=2), torch.arange(24).view(2, 12)
    nn.init.normal_(model.head.output.weight, std=10)
    ours = model.chunked_logits(ids, Context(ids, None, ids)).cross_entropy()
    logits = model(ids)
    theirs = functional.cross_entropy(logits.mT, ids, reduction="sum")
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, model.parameters())] for each in (ours, theirs)))
    assert not logits.allclose(model.features(ids, Context(ids)) @ model.head.output.weight.T)


def test_a_global_hook_is_traced_too(small):
    def shift(layer, inputs, output):
        return output.roll(-1, dims=1) if isinstance(layer, MLP) else None

    with nn.modules.module.register_module_forward_hook(shift), pytest.raises(UserError, match="a token sees"):
        checked(small)


def test_an_objective_may_hold_frozen_layers_and_a_reward_model():
    objective = CrossEntropy(z_loss=0.1)
    objective.judge, objective.reward = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    assert try_objective(objective, 37, 16) == ({"cross_entropy", "z_loss"}, [])


@pytest.mark.full
def test_a_score_is_plain_cross_entropy_whatever_the_model_adds(small, tmp_path):
    plain, with_term = (
        api.train(
            *small,
            f"model._target_={__name__}.{name}",
            "optimizer=sgd",
            "optimizer.lr=0",
            "train.steps=1",
            f"run.dir={tmp_path / name}",
        ).metrics[-1]
        for name in ("Bigram", "WithZLoss")
    )
    assert with_term["val/loss"] == plain["val/loss"] and with_term["train/loss"] > plain["train/loss"] + 0.2


@pytest.mark.full
def test_plan_a_sweep_and_eval_refuse_a_leak_too(lmexp, small):
    leaky = [f"model.mlp._target_={__name__}.Shifts"]
    lmexp(*small, *leaky, "data.isolate_documents=false", "train.steps=1", "run.dir=run")
    for command in (["plan", *small, *leaky], ["-m", *small, *leaky, "seed=0,1"], ["eval", "run", *small[-5:-4]]):
        assert f"a token sees {DOCUMENTS}" in lmexp(*command, status=2).stderr


@pytest.mark.full
def test_a_run_that_has_begun_goes_on_despite_a_value_that_mixes_rows(small, tmp_path, monkeypatch, capsys):
    command = [*small, f"model.mlp._target_={__name__}.BatchMean", "train.steps=2", f"run.dir={tmp_path / 'run'}"]
    with monkeypatch.context() as patch:
        patch.setattr("lmexp.run.checks.faults_of", lambda *_: [])
        api.train(*command, "train.stop_at=1")
    assert api.train(*command).status == "finished"
    assert api.fork(tmp_path / "run", "train.steps=3", f"run.dir={tmp_path / 'fork'}").status == "finished"


class TwoExits(Head):
    """Its features are twice as wide as the model."""

    def features(self, hidden, context):
        return torch.cat([self.norm(hidden), hidden], dim=-1)

    def logits(self, features):
        return 100 * self.output(features[..., : self.config.width])


class BothExits(Objective):
    def __init__(self, config):
        self.width = config.width

    def losses(self, logits):
        return {"loss": -logits.log_probabilities() - logits.log_probabilities(logits.features[..., self.width :])}


def test_an_objective_is_tried_and_counted_on_the_features_of_the_runs_head(small):
    plain, both = checked(small), checked(small, "model.head=TwoExits", "objective=BothExits")
    assert both.flops_per_token == plain.flops_per_token + 6 * plain.model.width * plain.model.vocab_size


def test_the_cap_holds_for_a_head_that_makes_its_own_logits():
    ids = torch.arange(8)[None]
    assert 1 < decoder(head=TwoExits, logit_cap=2.0)(ids).abs().max() <= 2 < decoder(head=TwoExits)(ids).abs().max()


class Decays(Attention):
    """Its state runs on from the padding into the prompt, and has faded by the end of a long one."""

    def forward(self, hidden, context):
        state, outputs = context.state(self), []
        last = state["last"] if state else 0
        for token in hidden.unbind(1):
            outputs.append(last := last / 2 + token)
        if state is not None:
            state["last"] = last
        return self.out(torch.stack(outputs, dim=1))


def test_a_state_that_does_not_start_anew_is_not_used_to_generate(small):
    run = checked(small, "model.attention=Decays", "data.isolate_documents=false", "data.seq_len=96")
    assert run.findings["model"].while_generating.why_not == "its state gives another output"
