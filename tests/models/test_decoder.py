import copy

import pytest
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from torch import nn

from lmexp.errors import UserError
from lmexp.models import Decoder, materialise, meta_parameters, starting_weights
from lmexp.models.kernels.attention import Mask, attend, dense_mask, first_keys
from lmexp.models.kernels.flex import FLEX_BLOCK, block_mask, flex_builds
from lmexp.models.splitting import block_plans
from lmexp.plan.activations import activation_bytes
from tests.models.helpers import SHAPES, assert_documents_are_isolated, context_of, decoder, meta_decoder, token_ids

every_shape = pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)


def preset(name):
    with initialize_config_module("lmexp.conf", version_base=None):
        node = OmegaConf.to_container(compose(overrides=[f"+model={name}"]).model)
    del node["_target_"]
    node["vocab_size"] = node.pop("default_tokenizer")["size"] or 257
    with meta_parameters():
        return Decoder(**node, seq_len=16)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama_470m", 468_239_360),
        ("llama_7b", 6_738_415_616),
        ("llama_13b", 13_015_864_320),
        ("llama_30b", 32_528_943_616),
        ("llama_65b", 65_285_660_672),
        ("gpt2_124m", 124_439_808),
        ("gpt2_774m", 774_030_080),
        ("gpt2_124m_untied_relu", 124_439_808 + 50_257 * 768),
    ],
)
def test_presets_have_the_published_parameter_counts(name, published):
    assert sum(weight.numel() for weight in preset(name).parameters()) == published


def test_every_weight_of_the_default_model_has_a_gradient_at_the_first_step():
    model = preset("tiny")
    materialise(model, starting_weights(model, 0))(token_ids(), None, token_ids().roll(1)).backward()
    assert all(weight.grad.abs().max() > 0 for weight in model.parameters())


@every_shape
def test_a_packed_document_has_the_logits_it_has_alone(options):
    model = decoder(**options)
    assert_documents_are_isolated(model, model)


@every_shape
def test_bf16_attention_isolates_documents_and_follows_fp32(options):
    model = decoder(**options)
    exact = model(token_ids())
    with torch.autocast("cpu", torch.bfloat16):
        assert context_of(model, exact).mask.kernel == "matmul"
        assert_documents_are_isolated(model, model, tolerance=0.05)
        assert (model(token_ids()) - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("shape", ["grouped", "gpt2"])
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-4), (True, 0.06)])
def test_long_packed_rows_have_the_loss_and_gradients_of_their_documents_alone(shape, mixed, tolerance):
    lengths = [[640, 1, 127, 60, 77], [130, 510, 128, 137]]
    model, ids = decoder(**SHAPES[shape], seq_len=905), token_ids(length=905)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    assert first_keys(positions)[::128].tolist() == [0, 0, 0, 0, 0, 640, 768, 768]

    def results(loss):
        return [loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])]

    documents = ids.flatten().split([length for row in lengths for length in row])
    expected = results(sum(model(each[None], None, each[None]) for each in documents))
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        loss = model(ids, positions, ids)
    for ours, alone in zip(results(loss), expected, strict=True):
        assert (ours - alone).norm() < tolerance * alone.norm()


@pytest.mark.full
def test_a_compiled_block_has_one_graph_wherever_the_documents_end():
    model, ids, graphs = decoder(seq_len=640, layers=1), token_ids(rows=1, length=640), []
    compiled = copy.deepcopy(model)
    compiled.blocks["0"].compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for length in (100, 300):
        positions = torch.arange(640)[None] % length
        torch.testing.assert_close(compiled(ids, positions), model(ids, positions), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_positions_stay_exact_when_the_whole_model_is_cast():
    model, hidden = decoder(), torch.zeros(1, 2000, 32)
    exact = context_of(model, hidden).rope[8]
    cast = context_of(model.bfloat16(), hidden.bfloat16()).rope[8]
    assert all(table.bfloat16().equal(other) for table, other in zip(exact, cast, strict=True))


def test_the_vanilla_family_equals_torchs_own_transformer_layers():
    model, ids = decoder(**SHAPES["vanilla"]), token_ids()
    angle = torch.arange(16)[:, None] / 10000 ** (torch.arange(32) // 2 * 2 / 32)
    waves = torch.where(torch.arange(32) % 2 == 0, angle.sin(), angle.cos())
    hidden = model.embedding.tokens.weight[ids] * 32**0.5 + waves
    for block in model.block_modules():
        layer, ours = nn.TransformerEncoderLayer(32, 4, 128, 0.0, batch_first=True), block.attention
        layer.self_attn.in_proj_weight.data = torch.cat([ours.q.weight, ours.k.weight, ours.v.weight])
        layer.self_attn.in_proj_bias.data = torch.cat([ours.q.bias, ours.k.bias, ours.v.bias])
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = ours.out, block.mlp.up, block.mlp.down
        layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
        hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(16))
    torch.testing.assert_close(model(ids), hidden @ model.head.output.weight.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("option", ["dropout", "attention_dropout"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_acts_in_training_only(option, dtype):
    model, plain = decoder(**{option: 0.5}).to(dtype), decoder().to(dtype)
    assert model(token_ids()).equal(plain(token_ids()))
    assert not model.train()(token_ids()).allclose(plain(token_ids()), atol=0.1)


def test_stages_compose_to_the_whole_model():
    whole, ids = decoder(kv_heads=2), token_ids()
    positions = torch.arange(16).repeat(2, 1) % 7
    first, last = copy.deepcopy(whole), copy.deepcopy(whole)
    first.keep_stage(range(1), first=True, last=False)
    last.keep_stage(range(1, 2), first=False, last=True)
    assert last(first(ids, positions), positions).equal(whole(ids, positions))


def packed_positions(length, device="cpu"):
    rows = [[length], [3, 2 * FLEX_BLOCK + 100, length], [FLEX_BLOCK, FLEX_BLOCK - 1, 1, length]]
    return torch.stack([torch.cat([torch.arange(size) for size in row])[:length] for row in rows]).to(device)


@pytest.mark.full
@pytest.mark.parametrize("length", [4 * FLEX_BLOCK, 3 * FLEX_BLOCK + 5])
def test_the_tiles_for_flex_attention_are_those_torch_finds_from_the_dense_mask(length):
    from torch.nn.attention.flex_attention import create_block_mask, create_mask

    visible = dense_mask(packed_positions(length), torch.float32) == 0
    ours = block_mask(packed_positions(length))
    theirs = create_block_mask(lambda row, _, query, key: visible[row, 0, query, key], 3, 1, length, length, "cpu")
    assert ours.to_dense().equal(theirs.to_dense())
    assert ours.full_kv_num_blocks.equal(theirs.full_kv_num_blocks)
    assert ours.full_kv_indices.equal(theirs.full_kv_indices)
    assert create_mask(ours.mask_mod, 3, 1, length, length, "cpu").equal(visible)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.full),  # which has the forward kernel only
        pytest.param(
            "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
        ),
    ],
)
def test_flex_attention_equals_dense_attention(device):
    positions = packed_positions(3 * FLEX_BLOCK + 5, device)
    sizes = [(3, heads, positions.size(1), 32) for heads in (4, 2, 2)]
    inputs = [torch.randn(size, device=device, requires_grad=device != "cpu") for size in sizes]
    flex = attend(*inputs, Mask("flex", block_mask(positions)))
    dense = attend(*inputs, Mask("sdpa", dense_mask(positions, torch.float32)))
    torch.testing.assert_close(flex, dense, atol=2e-3, rtol=2e-3)
    if device != "cpu":
        gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (flex, dense))
        torch.testing.assert_close(*gradients, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("kernel", ["matmul", "sdpa", "flex"])
def test_every_kernel_takes_a_parts_dropout_and_narrower_values(kernel):
    positions = torch.arange(12).repeat(200, 1) % 7
    q, k, v = torch.zeros(200, 4, 12, 16), torch.zeros(200, 2, 12, 16), torch.rand(1, 2, 12, 6).repeat(200, 1, 1, 1)
    dense = dense_mask(positions, torch.float32)
    mask = Mask(kernel, block_mask(positions) if kernel == "flex" else dense, positions=positions)
    expected = dense.softmax(-1) @ v.repeat_interleave(2, dim=1)
    torch.testing.assert_close(attend(q, k, v, mask), expected)
    torch.manual_seed(0)
    dropped = attend(q, k, v, mask, dropout=0.5)
    assert (dropped[:, :, 0] == 0).float().mean().item() == pytest.approx(0.5, abs=0.06)
    torch.testing.assert_close(dropped.mean(0), expected[0], atol=0.25, rtol=0)


def test_where_flex_attention_does_not_build_it_is_passed_over(capsys):
    """It has no backward kernel for a CPU, which thus serves as such a device."""
    assert not flex_builds(torch.device("cpu"), torch.float32, 2, 1, 16)
    assert "dense mask" in capsys.readouterr().err


@every_shape
@pytest.mark.parametrize("precision", ["fp32", "bf16_mixed", "bf16"])
def test_the_estimate_of_a_blocks_activations_is_near_what_it_saves(options, precision):
    mixed, dtype = precision == "bf16_mixed", torch.bfloat16 if precision == "bf16" else torch.float32
    model = decoder(**options, width=64, seq_len=64, dropout=0.1).to(dtype).train()
    hidden, saved = torch.randn(4, 64, 64, dtype=dtype, requires_grad=True), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autocast("cpu", enabled=mixed), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        model.blocks["0"](hidden, context_of(model, hidden))
    weights = {weight.data_ptr() for weight in model.parameters()}
    measured = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    estimate = activation_bytes(model, 4, 64, 4 if precision == "fp32" else 2, "cpu", mixed).block
    assert estimate == pytest.approx(measured, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, "model.heads=5 does not divide model.width=32"),
        ({"kv_heads": 3}, "model.kv_heads=3 does not divide"),
        ({"width": 36}, "even width per head"),
        ({"positions": "learned", "context_length": 8}, "use data.seq_len=8"),
        ({"positions": "learned", "seq_len": None}, "set model.context_length"),
        ({"rotary_scaling": {"type": "yarn", "factor": 2}}, "rotary_scaling"),
        ({"rotary_scaling": {"type": "linear", "factor": "two"}}, "rotary_scaling"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        meta_decoder(**options)


def test_tensor_parallelism_is_refused_where_the_heads_do_not_divide():
    with pytest.raises(UserError, match=r"parallel\.tp=2 does not divide model\.kv_heads=1"):
        block_plans(meta_decoder(kv_heads=1), 2)
