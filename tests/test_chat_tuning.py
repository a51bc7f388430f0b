"""A hub model and a user's chat file go in, and a model for plain transformers comes out."""

import json

import pytest
import torch

from lmexp.weights.loading import load_model
from tests.experiments import read_result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.full
def test_smollm2_learns_gsm8ks_style_under_fsdp(lmexp, real_data):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train, validation = (real_data / "chat" / f"gsm8k_chat_{split}.jsonl" for split in ("train", "validation"))
    data = ["data=chat", f"data.path={train}", f"data.val_path={validation}", "data.seq_len=384", "eval.loss.limit=8"]
    tuning = ["optimizer=adamw", "optimizer.lr=3e-4", "train.steps=12", "train.batch_size=2"]
    before = lmexp("eval", MODEL, *data, "--json").json["val/loss"]
    lmexp("model=hf", f"model.name={MODEL}", *data, *tuning, "parallel=fsdp", "hw.devices=2", "run.dir=run")
    after = read_result(lmexp.folder / "run")["metrics"]["val/loss"]
    assert after < 0.9 * before

    lmexp("export", "run", "out")
    theirs = AutoModelForCausalLM.from_pretrained(lmexp.folder / "out", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(lmexp.folder / "out")
    chats = [json.loads(line)["messages"] for line in validation.read_text().splitlines()[:8]]
    prompt = tokenizer.apply_chat_template(chats[1][:-1], add_generation_prompt=True, return_tensors="pt")
    ours, _ = load_model(str(lmexp.folder / "run"))
    with torch.no_grad():
        assert (ours(prompt["input_ids"]) - theirs(**prompt).logits).abs().max() < 1e-4

    untuned = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    (prompt_before, end_before), (prompt_after, end_after) = (
        torch.stack([scores(model, tokenizer, chat) for chat in chats]).T for model in (untuned, theirs)
    )
    assert end_after.min() > 0.8 and end_before.mean() < 0.5
    assert prompt_after.mean() > 0.9 * prompt_before.mean(), "it has learnt the prompts"


@torch.no_grad()
def scores(model, tokenizer, chat):
    """The mean loss on the prompt, and the probability of the end token after the reply."""
    prompt_length = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    end = (ids[0, 1:] == tokenizer.convert_tokens_to_ids("<|im_end|>")).nonzero()[-1, 0]
    return torch.stack([losses[: prompt_length - 1].mean(), (-losses[end]).exp()])
