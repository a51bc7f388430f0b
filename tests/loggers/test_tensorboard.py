import pytest

from lmexp.errors import UserError
from lmexp.loggers import TensorBoard

pytestmark = pytest.mark.full


def attempt(run, losses):
    logger = TensorBoard()
    logger.start(run)
    for step, loss in enumerate(losses, run.step + 1):
        logger.log({"step": step, "tokens": 100 * step, "train/loss": loss, "train/grad_norm": None})
    logger.finish("finished")


def read(run, axis):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run.folder / "tensorboard" / axis)).Reload()


def test_a_resume_hides_the_steps_that_a_crash_lost(run):
    attempt(run, [9, 8, 7, 6])
    attempt(run._replace(step=2), [5])

    by_step = read(run, "steps").Scalars("train/loss")
    assert [(point.step, point.value) for point in by_step] == [(1, 9), (2, 8), (3, 5)]
    by_tokens = read(run, "tokens").Scalars("by_tokens/train/loss")
    assert [(point.step, point.value) for point in by_tokens] == [(100, 9), (200, 8), (300, 5)]


def test_the_config_is_shown_as_a_code_block(run):
    attempt(run, [])
    text = read(run, "steps").Tensors("config/text_summary")[0].tensor_proto.string_val[0].decode()
    assert '"name": "<b>x</b>"' in text
    assert all(line.startswith("    ") for line in text.splitlines())


def test_a_missing_package_is_named_before_training(monkeypatch):
    monkeypatch.setattr("lmexp.loggers.trackers.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"lmexp\[tensorboard\]"):
        TensorBoard()
