"""The mixture of experts in one process, against plain loops and transformers."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.models import DecoderConfig, MoE
from lmexp.models.experts import Experts
from lmexp.models.kernels.grouped import GroupedLinear, grouped_product, in_recurring_sizes, one_by_one
from lmexp.optim import Muon, build_optimizer
from tests.models.helpers import decoder, load_hf, meta_decoder, roughen, token_ids, transformers_model, with_reported
from tests.parallel.meta_device import Watch


def token_by_token(moe, hidden):
    gate, up, down = (layer.weight.chunk(moe.experts.count) for layer in moe.experts.children())
    outputs = []
    for token in hidden.flatten(0, 1):
        shares = (moe.router.weight @ token).softmax(dim=0)
        chosen = (shares if moe.router.bias is None else shares + moe.router.bias).topk(moe.top_k).indices
        total = sum(shares[e] * down[e] @ (functional.silu(gate[e] @ token) * (up[e] @ token)) for e in chosen)
        outputs.append(total / (shares[chosen].sum() if moe.renormalize else 1))
    return torch.stack(outputs).view_as(hidden)


@pytest.mark.parametrize(
    ("width", "options"),
    [(16, {}), (6, {"renormalize": False, "top_k": 3}), (16, {"experts": 32, "top_k": 2, "balance": "bias"})],
    ids=["plain", "unaligned", "empty experts"],
)
def test_outputs_and_gradients_equal_a_loop_over_the_tokens(width, options):
    torch.manual_seed(0)
    moe = roughen(MoE(DecoderConfig(vocab_size=8, width=width, layers=1, heads=1, mlp_width=width + 4), **options))
    hidden, upstream = torch.randn(2, 2, 5, width)
    leaves = [hidden.requires_grad_(), *(weight for weight in moe.parameters() if weight.requires_grad)]
    ours, theirs = moe(hidden)[0], token_by_token(moe, hidden)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (ours, theirs)))


def balance_of(model, ids, targets):
    scale = 1 / int((targets != IGNORED).sum())
    loss, balance = with_reported(model, ids, None, targets, scale)
    (0 * loss).backward()
    return balance * scale


@pytest.mark.full
def test_the_balancing_loss_and_its_gradient_equal_transformers(tmp_path):
    theirs = transformers_model("mixtral", tmp_path, num_local_experts=4, num_hidden_layers=1, router_aux_loss_coef=0.3)
    ours, ids, real = load_hf(tmp_path), token_ids(1), torch.arange(16)[None] < 11
    expected = 0.3 * theirs(ids, attention_mask=real.long(), output_router_logits=True).aux_loss
    expected.backward()
    torch.testing.assert_close(balance_of(ours, ids, ids.where(real, IGNORED)), expected.detach())
    block = theirs.model.layers[0]
    pairs = {"mlp.router": block.mlp.gate, "attention.v": block.self_attn.v_proj}
    for name, layer in pairs.items():
        assert layer.weight.grad.norm() > 1e-3
        torch.testing.assert_close(ours.get_parameter(f"blocks.0.{name}.weight").grad, layer.weight.grad)


def test_muon_takes_each_expert_apart_and_leaves_the_router_to_adamw():
    model = decoder(layers=1, mlp=partial(MoE, experts=3), mlp_width=48)
    model(token_ids(), None, token_ids()).backward()
    moe = model.get_submodule("blocks.0.mlp")
    router = copy.deepcopy(moe.router.weight)
    router.grad = moe.router.weight.grad.clone()
    alone = [torch.nn.Parameter(each.detach().clone()) for each in moe.experts.up.weight.chunk(3)]
    for weight, gradient in zip(alone, moe.experts.up.weight.grad.chunk(3), strict=True):
        weight.grad = gradient.clone()
    build_optimizer(model, partial(Muon)).step()
    Muon(alone).step()
    torch.optim.AdamW([router], lr=3e-3, weight_decay=0).step()
    torch.testing.assert_close(moe.experts.up.weight, torch.cat(alone))
    torch.testing.assert_close(moe.router.weight, router)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mlp": partial(MoE, experts=2, top_k=3)}, "top_k=3 is more than"),
        ({"full_attention_layers": 2}, "needs a model.sliding_window"),
        ({"sliding_window": 4, "full_attention_layers": [2]}, "beyond the last"),
        ({"post_norm": True, "branch_norms": "both"}, "only one"),
    ],
)
def test_options_that_contradict_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        meta_decoder(**options)


def test_a_router_that_cannot_learn_must_be_asked_for(lmexp):
    single = ["plan", "model/mlp=moe", "model.mlp.top_k=1"]
    assert "router learns nothing" in lmexp(*single, "model.mlp.renormalize=true").output
    assert "router learns nothing" not in lmexp(*single).output
    by_class = ["plan", "model.mlp._target_=lmexp.models.MoE", "model.mlp.top_k=1"]
    assert "router learns nothing" in lmexp(*by_class, status=2).output


def test_padding_the_groups_changes_no_output_or_gradient():
    layer, counts, heights = GroupedLinear(4, 16, 8).bfloat16(), torch.tensor([3, 0, 130, 8]), []
    tokens = torch.randint(-2, 3, (141, 16)).bfloat16().requires_grad_()  # whole numbers, whose sums are exact
    layer.weight.data = torch.randint(-2, 3, layer.weight.shape).bfloat16()

    def product(tokens, counts):
        heights.append(counts.tolist())
        return layer(tokens, counts.cumsum(0, dtype=torch.int32))

    outputs = in_recurring_sizes(product, tokens, counts), product(tokens, counts)
    padded, plain = ((each, *torch.autograd.grad(each, (tokens, layer.weight), each.sign())) for each in outputs)
    assert heights[0] == [8, 0, 144, 8]
    torch.testing.assert_close(padded, plain, atol=0, rtol=0)


def test_products_one_by_one_equal_torchs_grouped_product():
    leaves = torch.randn(9, 8, requires_grad=True), torch.randn(4, 12, 8, requires_grad=True)
    ends, upstream = torch.tensor([2, 2, 9, 9], dtype=torch.int32), torch.randn(9, 12)
    outputs = (product(*leaves, ends) for product in (one_by_one, grouped_product))
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, leaves, upstream)) for each in outputs))


@pytest.mark.parametrize(("dtype", "waits"), [(torch.bfloat16, 0), (torch.float16, 1), (torch.float32, 1)])
def test_without_a_grouped_kernel_a_layer_waits_once(dtype, waits):
    experts = Experts(DecoderConfig(vocab_size=8, width=16, layers=1, heads=1), 4, 2).to("meta", dtype)
    tokens = torch.empty(6, 16, dtype=dtype, device="meta", requires_grad=True)
    with Watch() as watch:
        experts(tokens, torch.empty(4, dtype=torch.int64, device="meta")).backward(tokens)
    assert len(watch.waits) == waits


@pytest.mark.parametrize(
    ("major", "hip", "groups", "expected"),
    [(9, None, 1023, True), (9, None, 1024, False), (8, None, 8, False), (12, None, 8, False), (9, "7.0", 8, False)],
)
def test_which_gpus_have_a_grouped_kernel(monkeypatch, major, hip, groups, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.version, "hip", hip)
    tokens = SimpleNamespace(dtype=torch.bfloat16, is_cuda=True, device=0)
    assert GroupedLinear(1, 8, 8).has_kernel(tokens, range(groups)) == expected
