"""Continue a run from its folder alone."""

from lmexp import launch
from lmexp.commands.common import add_overrides, inherited, parser
from lmexp.commands.ending import conclude
from lmexp.config.keys import key_of
from lmexp.errors import UserError
from lmexp.run.opening import Origin
from lmexp.store import RunFolder


def main(argv: list[str]) -> None:
    command = parser("resume", __doc__)
    command.add_argument("run", metavar="RUN")
    add_overrides(command)
    args = command.parse_args(argv)
    folder = RunFolder(args.run)
    keys = {key_of(each) for each in args.overrides}
    if "run.dir" in keys:
        raise UserError("A run resumes in its own folder: move the folder, or use `lmexp fork`.")
    config = inherited(folder.config, args.overrides, args.config_dirs, run_dir=args.run)
    keeps_tokenizer = not any(key.startswith("tokenizer") for key in keys)
    tokenizer = folder.tokenizer_path.absolute() if keeps_tokenizer else None
    conclude(launch.train(config, Origin(args.overrides), saved_tokenizer=tokenizer))
