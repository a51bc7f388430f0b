"""Users' own DeepSpeed files."""

import json
from functools import partial

import pytest

from lmexp.errors import UserError
from lmexp.optim import AdamW
from lmexp.parallel.deepspeed import DeepSpeed, DeepSpeedPipeline
from tests.parallel.deepspeed.training import Experiment

pytestmark = pytest.mark.full

EXPERIMENT = Experiment(partial(AdamW, lr=1e-3, betas=(0.9, 0.95)))
CLEAN = '{\n"gradient_clipping": "auto",\n"zero_optimization": {"stage": 3, "reduce_bucket_size": 2e4}\n}\n'


@pytest.fixture
def write(tmp_path):
    def write(contents):
        path = tmp_path / "my ds [1].json"
        text = json.dumps(contents) if isinstance(contents, dict) else contents
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return str(path)

    return write


def engine_config(layout, experiment=EXPERIMENT):
    spec = experiment.spec()
    return layout._engine_config(spec, layout.arrange(spec, 2))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n\n" + CLEAN.replace("\n", "\n\n").rstrip(),
        CLEAN.replace("{\n", "{ // ZeRO-3 für alle\n# more\n/* and more */").replace("2e4}", "2e4,},"),
        CLEAN.replace('"auto"', '"Auto"').replace("3", '"3"'),
        CLEAN.replace("{\n", '{"amp": {"enabled": false, "opt_level": "O1"}, "sparse_gradients": false,'),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(write, text):
    clean = engine_config(DeepSpeed(config=write(CLEAN)))
    assert (clean["zero_optimization"]["stage"], clean["zero_optimization"]["reduce_bucket_size"]) == (3, 20000)
    assert engine_config(DeepSpeed(config=write(text))) == clean


def test_the_frozen_contents_stand_in_for_the_file(write):
    layout = DeepSpeed(config=write(CLEAN))
    assert engine_config(DeepSpeed(**json.loads(json.dumps(layout.resolved_config)))) == engine_config(layout)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"train_batch_size": 32}, r"train_batch_size = 32, but train.batch_size=8 "),
        ({"train_micro_batch_size_per_gpu": 4}, r"= 4, but train.micro_batch_size=2 "),
        ({"gradient_accumulation_steps": 1}, r"steps = 1, but .*train.micro_batch_size=2 makes it 2"),
        ({"gradient_clipping": 1.5}, r"gradient_clipping = 1.5, but train.clip_norm=0.5 "),
        ({"gradient_clipping": 0}, r"gradient_clipping = 0, but train.clip_norm=0.5 "),
        ({"bf16": {"enabled": True}}, r"bf16.enabled = true, but precision=fp32 makes it false"),
        ({"bfloat16": {"enabled": "true"}}, r"but precision=fp32"),
        ({"fp16": {"enabled": True}}, r"fp16.enabled = true, but precision=fp32"),
        ({"optimizer": {"params": {"lr": 3e-5}}}, r"lr = 3e-05, but optimizer.lr=0.001 "),
        ({"optimizer": {"params": {"betas": [0.9, 0.999]}}}, r"0.999\], but optimizer.betas=\[0.9, 0.95\]"),
        ({"scheduler": {"params": {"warmup_max_lr": 0.1}}}, r"0.1, but optimizer.lr=0.001 "),
        ({"zero_optimization": {"stage": 4}}, "stages are 0 to 3"),
        ({"zero_optimization": {"stage": "two"}}, 'stage = "two": .*integer'),
        ({"zero_optimization": {"overlap_com": True}}, "did you mean zero_optimization.overlap_comm"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "reduce_bucket_size = 'big': .*integer"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "does not support"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, 'only to "cpu"'),
        ({"tensor_parallel": {"autotp_size": 2}}, "does not support"),
        ({"communication_data_type": "int3"}, "int3"),
        ('{"train_batch_size": 8, "train_batch_size": 4}', "train_batch_size more than once"),
        (CLEAN[:-3], r"json:\d+: not a DeepSpeed config"),
        ("<!DOCTYPE html>\n<html><body>404 Not Found</body></html>", "DeepSpeed"),
        ("", "no DeepSpeed settings"),
        ("[1, 2]", "no DeepSpeed settings"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_conflict_or_a_fault_names_the_file_and_the_cause(write, contents, message):
    path = write(contents)
    with pytest.raises(UserError, match=message) as refusal:
        engine_config(DeepSpeed(config=path))
    assert path in str(refusal.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"parallel.config=.*absent.json: No such file"):
        DeepSpeed(config=str(tmp_path / "absent.json"))


def test_our_layout_keys_must_agree_with_the_file(write):
    path = write({"zero_optimization": {"stage": 2, "cpu_offload": True}})
    assert DeepSpeed(config=path).arrange(EXPERIMENT.spec(), 2).offload
    with pytest.raises(UserError, match=r"stage = 2, but parallel.zero_stage=3"):
        engine_config(DeepSpeed(3, config=path))
    with pytest.raises(UserError, match=r'device = "cpu", but parallel.offload=false'):
        engine_config(DeepSpeed(offload=False, config=path))
    with pytest.raises(UserError, match=r"stage = 2, but DeepSpeed's pipeline"):
        engine_config(DeepSpeedPipeline(config=path))


@pytest.mark.parametrize("contents", [{"gradient_accumulation_steps": 4}, {"train_micro_batch_size_per_gpu": 1}])
def test_the_file_chooses_the_micro_batch_if_we_do_not(write, contents):
    dims = DeepSpeed(config=write(contents)).arrange(Experiment(micro_batch_size=None).spec(), 2)
    assert (dims.micro_batch_size, dims.micro_batches, dims.zero_stage) == (1, 4, 0)
