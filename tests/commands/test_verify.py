import pytest

from tests.harness import ROOT

FORGETFUL = """
import torch

class Forgetful(torch.optim.SGD):
    '''Keeps its step count where no checkpoint looks.'''

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] *= self.calls
        super().step()
"""
LOCAL_NORM = """
import torch

class LocalNorm(torch.optim.SGD):
    '''Normalises each shard of a gradient, where it should normalise the whole.'''

    elementwise = True

    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                part = weight.grad.to_local() if hasattr(weight.grad, "to_local") else weight.grad
                part /= part.norm() + 1e-9
        super().step()
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "name", "wrong"),
    [(FORGETFUL, "Forgetful", "resume"), (LOCAL_NORM, "LocalNorm", "fsdp")],
    ids=["state", "shards"],
)
def test_a_wrong_component_fails_only_where_it_is_wrong(lmexp, small, source, name, wrong):
    (lmexp.folder / "optimizer").mkdir()
    (lmexp.folder / "optimizer" / "mine.yaml").write_text(f"_target_: mine.{name}\nlr: 0.05\n")
    (lmexp.folder / "mine.py").write_text(source)
    cases = ["--only", "resume", "--only", "fsdp"]
    report = lmexp("verify", "--config-dir", ".", *small, "optimizer=mine", *cases, "--json", status=1).json
    statuses = {case: result["status"] for case, result in report["cases"].items()}
    assert statuses == {"resume": "ok", "fsdp": "ok"} | {wrong: "mismatch"}


SKEWED = """
from lmexp.models import MLP

class Skewed(MLP):
    '''Its gradient is a little too large wherever there are several ranks.'''

    def forward(self, hidden):
        import torch.distributed as dist

        output = super().forward(hidden)
        is_wrong = dist.is_initialized() and dist.get_world_size() > 1
        return output + 0.05 * is_wrong * (output - output.detach())
"""


@pytest.mark.full
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_control_excuses_amplified_rounding_and_no_fault(lmexp, small, is_faulty):
    (lmexp.folder / "model" / "mlp").mkdir(parents=True)
    (lmexp.folder / "model" / "mlp" / "skewed.yaml").write_text("_target_: skewed.Skewed\n")
    (lmexp.folder / "skewed.py").write_text(SKEWED)
    folders = ("--config-dir", ROOT / "multirun_examples" / "ideas", "--config-dir", ".")
    chosen = ("optimizer=soap", *["model/mlp=skewed"] * is_faulty, "--only", "fsdp", "--json")
    case = lmexp("verify", *folders, *small, *chosen, status=int(is_faulty)).json["cases"]["fsdp"]
    assert min(case["weights"], case["control"]["weights"]) > case["tolerances"]["weights"]
    assert case["status"] == case["under_sgd"]["status"] == ("mismatch" if is_faulty else "ok")


@pytest.mark.full
def test_a_layout_that_does_not_apply_is_skipped_with_its_reason(lmexp):
    output = lmexp("verify", "--only", "deepspeed_zero3", "--only", "pipeline").output
    assert "deepspeed_zero3 skipped" in output and "optimizer=adamw" in output
    assert "Every chosen case that applies" in output


@pytest.mark.full
def test_a_large_recipe_is_shrunk_and_passes_everywhere(lmexp, small):
    data = [each for each in small if each.startswith(("data=", "data.path"))]
    report = lmexp("verify", "model=gpt2_774m", "tokenizer=bytes", "optimizer=adamw", *data, "--json").json
    assert {name: case["status"] for name, case in report["cases"].items() if case["status"] != "ok"} == {
        "ep": "skipped"
    }


@pytest.mark.full
@pytest.mark.parametrize("model", ["qwen3_30b_a3b", "gemma3_1b"])
def test_a_current_family_is_shrunk_with_its_experts_and_windows(lmexp, model):
    cases = ["ep", "cp"] if "a3b" in model else ["sequence_parallel"]
    sizes = [f"model={model}", "tokenizer=bytes", "model.vocab_size=null"]
    report = lmexp("verify", *sizes, *(f"--only={case}" for case in cases), "--json").json
    assert [case["status"] for case in report["cases"].values()] == ["ok"] * len(cases)


@pytest.mark.full
def test_skipping_every_case_is_no_success(lmexp, small):
    done = lmexp("verify", *small, "--only", "deepspeed_zero3", "--json", status=2)
    assert not done.json["ok"] and "Nothing was verified" in done.stderr


@pytest.mark.full
def test_on_one_device_fsdp_runs_on_one_rank_and_the_real_precision_is_tried(lmexp, small):
    cases = [f"--only={name}" for name in ("ddp", "fsdp", "tp", "precision", "compile")]
    report = lmexp("verify", "--on-device", *small, "optimizer=adamw", "precision=bf16_mixed", *cases, "--json").json[
        "cases"
    ]
    assert [case["status"] for case in report.values()] == ["skipped", "ok", "skipped", "ok", "skipped"]
    assert report["fsdp"]["weights"] < 1e-4 < report["precision"]["weights"]
    assert not any(lmexp.folder.iterdir())
