import pytest
import torch

from lmexp.errors import RunError, UserError
from lmexp.models import generate_text
from tests.models.helpers import SHAPES, decoder, load_hf, transformers_model


class Numbers:
    """Writes each id out."""

    def __init__(self, vocab_size=260, stop_ids=(), separator_id=0):
        self.vocab_size, self.stop_ids, self.separator_id, self.start_id = (vocab_size, stop_ids, separator_id, None)

    def decode(self, ids):
        return "".join(f" {token}" for token in ids)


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
    ids, cache = torch.arange(3, 12)[None], {}
    cached = torch.cat([model.next_logits(ids[:, :length], cache) for length in range(3, 10)])
    torch.testing.assert_close(cached, model(ids)[0, 2:], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("mistral", {"sliding_window": 4}), ("bloom", {})])
def test_a_wrapped_model_generates_what_transformers_does(tmp_path, kind, options):
    theirs = transformers_model(kind, tmp_path, **options)
    assert sample(load_hf(tmp_path), max_tokens=10, temperature=0) == greedy(lambda ids: theirs(ids).logits, 10)


def test_text_may_outgrow_the_context():
    model, prompt = decoder(**SHAPES["gpt2"]), list(range(40))
    text = sample(model, prompt=prompt, max_tokens=50)
    assert len(text) == 50 and text == sample(model, prompt=prompt[-16:], max_tokens=50)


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
    with pytest.raises(UserError, match="--prompt"):
        sample(model, Numbers(separator_id=None), prompt=[])


def test_diverged_weights_are_named():
    model = decoder()
    model.head.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample(model)
