import pytest

import lmexp as api
from tests.tuning.support import saved_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    saved_model(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="session")
def hub(base):
    """Overrides that start from `base`, with an optimizer that would show a wrong scale."""
    plain = ["precision=fp32", "hw=cpu", "run.sample_tokens=0", "schedule=constant", "schedule.warmup_steps=0"]
    sgd = ["optimizer=sgd", "optimizer.lr=0.05", "train.clip_norm=0"]
    return ["model=hf", f"model.name={base}", *plain, *sgd]


@pytest.fixture(scope="session")
def text(small):
    return [each for each in small if each.startswith(("data", "train.batch_size"))]


@pytest.fixture
def train(tmp_path, hub, text):
    def train(name, *overrides, model=hub[:2]):
        api.train(*model, *hub[2:], *text, "train.steps=2", "eval=none", *overrides, f"run.dir={tmp_path / name}")
        return tmp_path / name

    return train
