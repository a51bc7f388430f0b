"""Score a run, a Hugging Face folder or a hub model."""

import copy

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.config import Config
from lmexp.config.composition import parse
from lmexp.console import say, warn
from lmexp.errors import UserError
from lmexp.launch import evaluate
from lmexp.launch.session import is_leader
from lmexp.run.evaluation import Evaluation
from lmexp.run.loading import model_config
from lmexp.store import find_checkpoint

LONGEST_DEFAULT_WINDOW = 2048  # rotary models claim lengths that few devices could score


def main(argv: list[str]) -> None:
    command = parser("eval", __doc__)
    command.add_argument("model", metavar="MODEL")
    add_overrides(command)
    command.add_argument("--step", type=int, help="of the run's checkpoint; the latest by default")
    add_json(command)
    args = command.parse_args(argv)

    with stdout_reserved():
        config = model_config(args.model, args.overrides, args.step, args.config_dirs)
        given = {override.key_or_group: override.value() for override in parse(args.overrides)}
        _keep_named_evals(config, given.get("eval", "loss"))
        if config["init_from"] is None and "loss" not in config["eval"] and "data.seq_len" not in given:
            config["data"]["seq_len"] = _own_length(config)
        if "loss" in config["eval"] and "data" not in given and not find_checkpoint(args.model, args.step):
            warn(
                f"{args.model} is not a run, so val/loss is that of the default data, in rows of "
                f"{config['data']['seq_len']} tokens. Choose your own with data=... and data.seq_len."
            )
        metrics = evaluate(config)
    if not metrics:
        raise UserError("The data has no validation split: set data.val_path, or name another eval.")

    if is_leader() and args.json:
        print_json(metrics)
    elif is_leader():
        for name, value in metrics.items():
            say(f"{name:<{max(map(len, metrics))}}  {value:{',' if isinstance(value, int) else '.4f'}}")


def _keep_named_evals(config: Config, named: object) -> None:
    """Unlike training, this runs `loss` only if it is named."""
    if "loss" not in (named if isinstance(named, list) else [named]):
        config["eval"]["loss"] = None
    config["eval"] = {name: node for name, node in config["eval"].items() if node is not None}
    if not config["eval"]:
        raise UserError("There is nothing to score: name an eval, such as eval=perplexity.")


def _own_length(config: Config) -> int:
    """The length that a Hugging Face model was made for, which the default data knows nothing of."""
    probe = copy.deepcopy(config)
    probe["data"]["seq_len"] = 1
    model = Evaluation(probe).model
    return model.context_length or min(model.trained_length or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)
