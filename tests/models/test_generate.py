import pytest
import torch

from lmexp.config import compose
from lmexp.config.setup import resolve_setup
from lmexp.contracts import Sampling
from lmexp.errors import RunError, UserError
from lmexp.models import batching, generate_text, generate_texts
from lmexp.models.sampling import choose_tokens
from lmexp.modern import ModernAttention
from lmexp.weights.loading import open_model
from tests.models.helpers import (
    SHAPES,
    Numbers,
    assert_generates_as_without_a_cache,
    decoder,
    load_hf,
    transformers_model,
)


def sample(model, tokenizer=None, prompt=(5, 6, 7), **options):
    return [int(word) for word in generate_text(model, tokenizer or Numbers(), prompt, **options).split()]


def greedy(logits_of, count):
    ids = [5, 6, 7]
    for _ in range(count):
        ids.append(int(logits_of(torch.tensor([ids]))[0, -1].argmax()))
    return ids[3:]


@pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)
def test_the_cache_changes_nothing(options):
    model = decoder(**options)
    assert sample(model, max_tokens=14, temperature=0) == greedy(model, 14)
    assert_generates_as_without_a_cache(model, model)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "options"), [("mistral", {"sliding_window": 4}), ("bloom", {})])
def test_a_wrapped_model_generates_what_transformers_does(tmp_path, kind, options):
    theirs = transformers_model(kind, tmp_path, **options)
    assert sample(load_hf(tmp_path), max_tokens=10, temperature=0) == greedy(lambda ids: theirs(ids).logits, 10)
    assert_generates_as_without_a_cache(load_hf(tmp_path), lambda ids: theirs(ids).logits)


def test_text_may_outgrow_the_context(capfd):
    model, prompt = decoder(**SHAPES["gpt2"]), list(range(40))
    text = sample(model, prompt=prompt, max_tokens=50, temperature=0)
    assert len(text) == 50 and text == sample(model, prompt=prompt[-16:], max_tokens=50, temperature=0)
    assert capfd.readouterr().err.count("The model continues from the last 16.") == 1


def test_sampling_follows_its_seed_and_leaves_the_run_as_it_was():
    model, state = decoder(dropout=0.5).train(), torch.get_rng_state()
    first, again, other = (sample(model, max_tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert model.training and state.equal(torch.get_rng_state())


def test_sampling_stays_within_the_tokenizer_and_the_top_k():
    model = decoder()
    assert set(sample(model, Numbers(vocab_size=3), max_tokens=60, temperature=9, top_k=None)) == {0, 1, 2}
    assert sample(model, max_tokens=8, temperature=9, top_k=1) == greedy(model, 8)


def test_a_stop_token_ends_the_text():
    model = decoder()
    text = sample(model, max_tokens=12)
    assert sample(model, Numbers(stop_ids=(text[5],)), max_tokens=12) == text[: text.index(text[5])]


def test_an_empty_prompt_starts_a_document():
    model = decoder()
    assert sample(model, prompt=[], max_tokens=5) == sample(model, prompt=[0], max_tokens=5)
    with pytest.raises(UserError, match="a prompt that is not empty"):
        sample(model, Numbers(separator_id=None), prompt=[])


def test_diverged_weights_are_named():
    model = decoder()
    model.head.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample(model)


@pytest.mark.parametrize("shape", ["grouped", "gpt2"])
def test_a_sampled_reply_does_not_depend_on_its_batch(shape):
    model, tokenizer = decoder(**SHAPES[shape]), Numbers(stop_ids=tuple(range(9)))
    prompts, options = [list(range(10, 10 + length)) for length in (3, 14, 1, 30, 7)], {"max_tokens": 90, "top_p": 0.9}
    together = generate_texts(model, tokenizer, [*prompts, prompts[0]], **options)
    assert together[:-1] == [generate_text(model, tokenizer, prompt, **options) for prompt in prompts]
    assert together[0] != together[-1] and len({len(text.split()) for text in together}) > 2


def test_the_cache_grows_with_a_long_reply():
    model = decoder(kv_heads=2, seq_len=200)
    assert sample(model, max_tokens=140, temperature=0) == greedy(model, 140)


def test_a_stop_string_may_span_tokens_and_is_not_sought_in_the_prompt():
    model = decoder()
    text = generate_text(model, Numbers(), [5, 6, 7], max_tokens=12)
    stop = text[text.index(" ", 9) - 1 :][:4]
    assert generate_text(model, Numbers(), [5, 6, 7], max_tokens=12, stop=["x", stop]) == text[: text.index(stop)]
    assert generate_text(model, Numbers(), [5, 6, 7], max_tokens=12, stop=f"6 7{text[:2]}") == text


@pytest.mark.parametrize(
    "options", [{"top_k": None}, {"top_k": 5}, {"top_k": None, "top_p": 0.6}, {"top_k": 9, "top_p": 0.8}]
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(options):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits, draws = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), 4000
    tokens = choose_tokens(logits.expand(draws, -1), [each / draws for each in range(draws)], Sampling(**options))
    scores = TopPLogitsWarper(options.get("top_p", 1.0))(
        None, TopKLogitsWarper(options["top_k"] or 30)(None, logits / 0.8)
    )
    shares = torch.tensor(tokens).bincount(minlength=30) / draws
    torch.testing.assert_close(shares, scores.softmax(1)[0], atol=1.01 / draws, rtol=0)


def test_a_hook_that_looks_at_earlier_tokens_is_given_them():
    model = decoder()
    model.embedding.register_forward_hook(lambda layer, inputs, hidden: hidden.cumsum(dim=1))
    assert_generates_as_without_a_cache(model, model)


@pytest.mark.parametrize("options", [*SHAPES.values(), {"sliding_window": 3}], ids=[*SHAPES, "windows"])
def test_a_prefix_that_all_prompts_share_is_computed_once(options):
    model, prompts, shapes = decoder(**options), [[5, 6, 7, 8, 1], [5, 6, 7, 8, 2, 3, 4], [5, 6, 7, 8, 9, 9]], []
    alone = [generate_text(model, Numbers(), prompt, max_tokens=6, temperature=0) for prompt in prompts]
    model.embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert generate_texts(model, Numbers(), prompts, max_tokens=6, temperature=0) == alone
    # The first two passes find out that the hook mixes no tokens.
    assert shapes[2:4] == ([(3, 7), (3, 1)] if any(model.config.windows) else [(1, 4), (3, 3)])


@pytest.mark.parametrize("options", [{}, {"attention": ModernAttention}])
def test_a_groups_prompt_is_computed_once(options):
    model, prompts, shapes = decoder(**options), [[5, 6, 7], [8, 9]] * 3, []
    options = {"max_tokens": 6, "temperature": 0}
    alone = [generate_text(model, Numbers(), prompt, **options) for prompt in prompts]
    model.embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert generate_texts(model, Numbers(), prompts, **options) == alone
    assert shapes[-6:] == [(2, 3), *[(6, 1)] * 5]


REFILLED = {
    "plain": {"kv_heads": 2},
    "windows": {"sliding_window": 3},
    "looks_back": {"attention": ModernAttention},
    "slides": {"seq_len": 16},
}


@pytest.mark.parametrize("shared", [[], [20, 21, 22]])
@pytest.mark.parametrize("name", REFILLED)
def test_ended_rows_are_refilled_and_no_reply_changes(monkeypatch, name, shared):
    model, tokenizer = decoder(**{"seq_len": 64} | REFILLED[name]), Numbers(stop_ids=tuple(range(25)))
    prompts = [shared + list(range(30 + length, 30 + 2 * length)) for length in range(1, 13)]
    alone = [generate_text(model, tokenizer, prompt, max_tokens=24) for prompt in prompts]
    heights = []
    monkeypatch.setattr(batching, "MOST_ROWS", 3)
    monkeypatch.setattr("lmexp.models.generate.choose_tokens", noting_heights(heights))
    assert generate_texts(model, tokenizer, prompts, max_tokens=24) == alone
    passes = [min(len(text.split()) + 1, 24) for text in reversed(alone)]
    assert max(heights) == 3 and sum(heights) == sum(passes)
    assert len(heights) != sum(max(passes[start : start + 3]) for start in range(0, 12, 3)), "in fixed batches"


def noting_heights(heights):
    return lambda logits, *others: heights.append(len(logits)) or choose_tokens(logits, *others)


def test_cudnn_is_kept_out_of_generation_alone():
    model, allowed = decoder(), []
    model.head.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    sample(model, max_tokens=2)
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("shape", ["grouped", "gpt2"])
def test_bf16_logits_are_those_of_plain_passes_and_the_layers_stay_plain(monkeypatch, shape):
    model, logits = decoder(**SHAPES[shape]).bfloat16(), []
    monkeypatch.setattr("lmexp.models.generate.choose_tokens", lambda each, *_: logits.append(each) or [1])
    for _ in range(2):
        logits.clear()
        sample(model, max_tokens=3)
        expected = model(torch.tensor([[5, 6, 7, 1, 1]]))[0, 2:]
        torch.testing.assert_close(torch.cat(logits), expected, rtol=0, atol=0.03 * expected.abs().max().item())
        model.blocks["0"].mlp.down.weight.data.mul_(-3)
    assert type(model.head.output) is torch.nn.Linear


@pytest.mark.parametrize("answers_prompts", [False, True])
def test_only_a_model_of_running_text_loses_the_start_of_a_long_prompt(answers_prompts, capsys):
    model, prompt = decoder(seq_len=8), list(range(5, 25))
    model.answers_prompts = answers_prompts
    whole, cut = (int(model(torch.tensor([ids]))[0, -1].argmax()) for ids in (prompt, prompt[-8:]))
    assert whole != cut
    assert sample(model, prompt=prompt, max_tokens=1, temperature=0) == [whole if answers_prompts else cut]
    assert "The prompt has 20 tokens, but the model was made for 8." in capsys.readouterr().err


@pytest.mark.parametrize(("experiment", "answers"), [([], False), (["experiment=grpo_toy"], True)])
def test_a_source_says_whether_its_model_answers_prompts(experiment, answers):
    """The toy's source is a subclass, as a user's would be, and its prompts have no chat template."""
    blueprint = open_model(resolve_setup(compose([*experiment, "tokenizer=bytes"])))
    assert blueprint.model.answers_prompts == answers


def test_a_prompt_that_a_model_cannot_see_whole_is_refused():
    model = decoder(seq_len=8, context_length=8)
    model.answers_prompts = True
    with pytest.raises(UserError, match="made for 8"):
        sample(model, prompt=range(5, 14))
