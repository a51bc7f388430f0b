"""A subclass with a loss of its own: what is refused, what a fork keeps, and which runs then compare."""

import pytest
from torch.nn.functional import logsigmoid

import lmexp as api
from lmexp.commands.alike import evaluate_alike
from lmexp.config import apply_overrides, compose
from lmexp.errors import UserError
from lmexp.models import MoE
from lmexp.objectives import Dpo, Grpo, Kto, Pattern, RewardModel
from lmexp.verify.hooks import check_hook
from tests.harness import read_metrics
from tests.tuning.support import pairs, write_lines

PATTERN = ["objective.reward._target_=lmexp.objectives.Pattern", "objective.reward.regex='[a-z]'"]


class Same(Dpo):
    def __init__(self, unused: int = 0, **others):
        super().__init__(**others)

    def pair_loss(self, chosen, rejected):
        return -logsigmoid(self.beta * ((chosen.log_p - chosen.reference) - (rejected.log_p - rejected.reference)))


class SamePolicy(Grpo):
    def policy_loss(self, log_p, ratio, advantages):
        return super().policy_loss(log_p, ratio, advantages)


class Margin(RewardModel):
    def pair_loss(self, chosen, rejected):
        return (3 - (chosen - rejected)).relu()


class OwnPattern(Pattern):
    pass


class OwnMixture(MoE):
    pass


@pytest.mark.parametrize(
    ("base", "hook", "loss", "message"),
    [
        (Dpo, "pair_loss", lambda _, a, b: (a.log_p - b.log_p).mean(), r"shape \[\], and must return \[8\]"),
        (Dpo, "pair_loss", lambda _, a, b: a.log_p - b.log_p.mean().detach(), "depends on the others"),
        (Dpo, "pair_loss", lambda _, a, b: a.logp, r"fails: .*logp.*`log_p`"),
        (Kto, "reply_loss", lambda _, gain, good: gain[:, None] * good, r"shape \[8, 8\]"),
        (Kto, "reply_loss", lambda _, gain, good: gain / gain.std(), "depends on the others"),
        (Kto, "pair_loss", lambda _, a, b: a, "never be called: the loss of a Kto is its reply_loss"),
        (Grpo, "policy_loss", lambda _, p, r, a: a * p.sum(1, keepdim=True), r"\[8, 1\], and must return \[8, 6\]"),
        (Grpo, "policy_loss", lambda _, p, r, a: a * p / len(p), "depends on the others"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_loss_that_would_only_look_right_is_refused(base, hook, loss, message):
    objective = type("Own", (base,), {hook: loss})(*[lambda record, text: 0] * (base is Grpo))
    with pytest.raises(UserError, match=message):
        check_hook(objective)


def test_a_reward_and_a_part_keep_the_keys_of_their_base():
    frozen = compose(["experiment=grpo_toy", "hw=cpu", *PATTERN, "model/mlp=moe", "model.mlp.top_k=3"])
    classes = {"objective": "SamePolicy", "objective.reward": "OwnPattern", "model.mlp": "OwnMixture"}
    config = apply_overrides(frozen, [f"{key}._target_={__name__}.{name}" for key, name in classes.items()])
    assert config["objective"]["reward"]["regex"] == "[a-z]" and config["model"]["mlp"]["top_k"] == 3
    assert config["objective"].keys() == frozen["objective"].keys()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("own_losses")
    train = write_lines(folder / "pairs.jsonl", pairs(16))
    data = ["data=preference", f"data.path={train}", "data.val_fraction=0.25", "train.batch_size=2", "train.steps=2"]
    dpo = [*hub, "objective=dpo", "objective.beta=0.5", *data, "train.log_every=1"]
    api.train(*dpo, f"run.dir={folder / 'dpo'}")
    for name, own in {"plain": [], "own": [f"objective._target_={__name__}.Same"]}.items():
        api.fork(folder / "dpo", *own, "train.steps=3", f"run.dir={folder / name}")
    return folder, data


def alike(*models, overrides=()):
    report = evaluate_alike([(str(each), None) for each in models], ["hw=cpu", *overrides], [])
    return [each["metrics"] for each in report["models"]], report["left_out"]


@pytest.mark.full
def test_a_fork_with_the_same_formula_is_the_plain_fork(runs):
    folder, _ = runs
    for metric in ("train/loss", "val/preference_loss"):
        assert read_metrics(folder / "own", metric) == read_metrics(folder / "plain", metric)
    scores = api.evaluate(folder / "dpo", f"objective._target_={__name__}.Same", "hw=cpu")
    assert scores["val/margin"] == pytest.approx(read_metrics(folder / "dpo", "val/margin")[-1], rel=1e-4)


@pytest.mark.full
def test_only_runs_with_one_reference_have_their_preferences_side_by_side(runs, base, capfd):
    folder, _ = runs
    api.fork(folder / "dpo", "objective=kto", "train.steps=3", f"run.dir={folder / 'kto'}")
    said = "".join(capfd.readouterr())
    assert all(each in said for each in ("objective.beta: 0.5 -> 0.1", "optimizer.lr: 0.05 ->", "reference is now"))
    assert "val/preference_accuracy" in alike(folder / "own", folder / "kto")[1]
    scores, left_out = alike(base, folder / "kto", folder / "dpo", folder / "own")
    logged = [read_metrics(folder / each, "val/margin")[-1] for each in ("dpo", "own")]
    assert "val/margin" not in scores.pop(1) and not left_out
    assert [each["val/margin"] for each in scores] == pytest.approx([0, *logged], rel=1e-4)


@pytest.mark.full
def test_a_reward_models_own_loss_trains_it(runs, hub, tmp_path):
    run = api.train(*hub, f"objective._target_={__name__}.Margin", *runs[1], "train.log_every=1", f"run.dir={tmp_path}")
    assert read_metrics(run.path, "train/loss")[0] == 3


@pytest.mark.full
def test_grpo_forks_between_two_updates_and_lends_its_reward(runs, hub, base, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"{number} is"} for number in range(16)])
    grpo = ["objective=grpo", "data=prompts", f"data.path={prompts}", "data.val_fraction=0.5", "train.batch_size=2"]
    grpo += [*PATTERN, "objective.max_new_tokens=3", "objective.updates=2", "objective.kl_weight=1"]
    parent = api.train(*hub, *grpo, "train.steps=1", "train.log_every=1", f"run.dir={tmp_path / 'grpo'}").path
    plain = api.fork(parent, "train.steps=3", f"run.dir={tmp_path / 'plain'}").path
    own = api.fork(parent, f"objective._target_={__name__}.SamePolicy", "train.steps=3", f"run.dir={tmp_path / 'own'}")
    for metric in ("train/loss", "train/kl"):
        assert read_metrics(own.path, metric) == read_metrics(plain, metric)
    scores, _ = alike(base, runs[0] / "dpo", own.path)
    logged = read_metrics(plain, "val/reward")
    assert [scores[0], scores[2]] == [{"val/reward": logged[0]}, {"val/reward": logged[-1]}]
    assert scores[1].keys() == {"val/reward"} and logged[0] > 0
    assert alike(base, parent, own.path, overrides=["objective.reward.regex='^'"])[0] == [{"val/reward": 1}] * 3
