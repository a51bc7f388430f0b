from unittest.mock import Mock

from lmexp.loggers import Guarded


def drive(logger, run):
    guarded = Guarded(logger)
    guarded.start(run)
    for step in (1, 2, 3):
        guarded.log({"step": step})
    guarded.finish("finished")


def test_failures_give_one_warning_and_later_calls_still_arrive(run, capsys):
    logger = Mock(**{"log.side_effect": [OSError("disk full"), OSError("disk full"), None]})
    drive(logger, run)
    assert capsys.readouterr().err.count("disk full") == 1
    logger.log.assert_called_with({"step": 3})
    logger.finish.assert_called_once_with("finished")


def test_a_logger_that_did_not_start_is_left_alone(run, capsys):
    logger = Mock(**{"start.side_effect": RuntimeError("no server")})
    drive(logger, run)
    assert "no server" in capsys.readouterr().err
    assert [call[0] for call in logger.method_calls] == ["start"]
