import pytest
import torch

from lmexp.config import compose
from lmexp.data import load_tokenizer
from lmexp.objectives import Classifier
from lmexp.run import Run
from tests.harness import read_metrics
from tests.tuning.support import as_messages, assert_same_update, one_step_options, pairs, reworded, write_lines

pytestmark = pytest.mark.full


def classifier(folder):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.float32)


@pytest.mark.parametrize("form", [dict, as_messages])
def test_it_trains_as_in_trl_and_its_export_grades_as_it_did(lmexp, hub, base, form):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import RewardConfig, RewardTrainer

    records, held = list(map(form, pairs(6))), list(map(form, reworded(pairs(3, seed=1))))
    paths = [write_lines(lmexp.folder / name, each) for name, each in (("a.jsonl", records), ("b.jsonl", held))]
    data = ["data=preference", f"data.path={paths[0]}", f"data.val_path={paths[1]}", "data.pack=false"]
    done = lmexp(*hub, "objective=reward_model", *data, "train.batch_size=6", "train.steps=2", "run.dir=run")
    assert "Finished 2 steps.  val/preference_loss" in done.stdout and "lmexp generate" not in done.stdout
    exported = lmexp("export", "run", "out")
    assert "LlamaForSequenceClassification" in exported.stdout and not exported.stderr

    start, model, tokenizer = classifier(base), classifier(base), AutoTokenizer.from_pretrained(base)
    for each in (start, model):
        each.score.weight.data.zero_()
    tokenizer.pad_token = "Z"  # which no record has
    options = RewardConfig(**one_step_options(lmexp.folder, per_device_train_batch_size=6, max_steps=2))
    RewardTrainer(model, options, train_dataset=Dataset.from_list(records), processing_class=tokenizer).train()
    assert_same_update(classifier(lmexp.folder / "out"), model, start)

    reward, prompts = Classifier(str(lmexp.folder / "out")), [each["prompt"] for each in held]
    chosen, rejected = (sum(reward(prompts, [each[side] for each in held])) for side in ("chosen", "rejected"))
    margin = read_metrics(lmexp.folder / "run", "val/margin")[-1]
    assert (chosen - rejected) / 3 == pytest.approx(margin, rel=1e-4) and abs(margin) > 1e-3
    assert lmexp("eval", "run", "--json").json["val/margin"] == pytest.approx(margin, rel=1e-4)
    lmexp(*hub, "objective=reward_model", *data, "init_from=run", "train.batch_size=6", "train.steps=1", "run.dir=more")
    assert read_metrics(lmexp.folder / "more", "val/margin")[0] == pytest.approx(margin, rel=1e-4)

    grpo = [*hub, "objective=grpo", "data=prompts", data[1], "objective.max_new_tokens=4", "train.batch_size=2"]
    grpo += ["objective.reward._target_=lmexp.objectives.Classifier", "data.val_fraction=0", "train.steps=1"]
    lmexp(*grpo, "objective.reward.model=out", "run.dir=policy")
    assert read_metrics(lmexp.folder / "policy", "rewards/equal_groups") == [0]
    assert "no trained layer" in lmexp(*grpo, f"objective.reward.model={base}", status=2).stderr


def test_it_grades_the_conversation_that_the_model_saw_and_knows_its_own_weights(tmp_path, hub, base):
    (model := classifier(base)).save_pretrained(folder := tmp_path / "scorer")
    (tokenizer := load_tokenizer(str(base))).save(folder)
    path = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])
    data = ["data=prompts", f"data.path={path}", "data.val_fraction=0", "data.system=Briefly"]
    [row], reward = Run(compose([*hub, "objective=grpo", *data])).dataset.train, Classifier(str(folder))
    assert row.asked == [{"role": "system", "content": "Briefly"}, {"role": "user", "content": "Hi"}]
    ids = [*row.prompt, *b"Yes", tokenizer.backend.token_to_id("<|im_end|>"), *b"\n"]
    [score] = reward([row.asked], [[{"role": "assistant", "content": "Yes"}]])
    assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), rel=1e-5)

    assert Classifier(str(folder)).grading_version == reward.grading_version
    model.model.layers[0].mlp.up_proj.weight.data[-1, -1] += 1
    model.save_pretrained(folder)
    assert Classifier(str(folder)).grading_version != reward.grading_version
