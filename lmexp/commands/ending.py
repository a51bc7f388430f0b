"""What the commands that train say when a run ends."""

import shlex
import textwrap
from pathlib import Path

from lmexp.config.kinship import KIND, forms_of
from lmexp.console import counted, printable, say, warn
from lmexp.contracts import Metrics
from lmexp.errors import RunError, UserError
from lmexp.launch.session import is_leader
from lmexp.store import RunFolder
from lmexp.store.checkpoint import list_checkpoints
from lmexp.store.folder import RunResult
from lmexp.store.metrics import Records
from lmexp.weights.loading import load_model

OF_TEXT = ("val/loss", "val/perplexity", "val/bits_per_byte")
SAMPLE_LIMIT_BYTES = 200e6  # of the checkpoint, or of an adapter's base; a larger model would keep the user waiting


def conclude(run: RunResult) -> None:
    if run.status == "diverged":
        path = shlex.quote(str(run.path))
        raise RunError(
            f"The run diverged at step {run.step}: its gradients, weights or score were not finite. Lower "
            f"optimizer.lr, afresh or from a checkpoint at which the loss was still falling: lmexp fork {path} "
            "--step STEP optimizer.lr=RATE\n"
            f"To see what happened: lmexp replay {path} --step {_first_bad_step(run)}"
        )
    if run.had_ended or not is_leader():
        return
    if run.status == "stopped":
        say(f"Stopped after step {run.step}. Continue with: lmexp resume {shlex.quote(str(run.path))}")
        return
    folder = RunFolder(run.path)
    say(f"\nFinished {counted(run.step, 'step')}.  {_scores(folder, run.last_metrics)}".rstrip())
    if patience := folder.config["train"]["patience"]:
        best, waited = (ranking := folder.ranking()).standing()
        if not ranking.measured:
            warn(f"train.patience had no effect, as no eval gave run.metric={ranking.metric}: name another.")
        elif waited >= patience:
            say(f"{ranking.metric} has not improved since step {best}, whose weights --step best takes.")
    if (first := next(iter(Records(folder.metrics_path)), {})).get("step") == 0:
        say(f"Before step 1.  {_scores(folder, first)}")
    if skipped := run.last_metrics.get("train/skipped_steps"):
        on_purpose = any(folder.config["train"][key] for key in ("skip_spikes", "skip_steps"))
        warn(f"Skipped {counted(round(skipped), 'update')}{'' if on_purpose else ' whose gradients were not finite'}.")
    if _writes(folder) and "text" in forms_of(folder.config["data"]):  # any other model needs a question
        _show_sample(folder)
    say("\nNext:" + "".join(f"\n  lmexp {command}" for command in _next_commands(folder, run.step)))


def _writes(folder: RunFolder) -> bool:
    """A reward model's text, and its loss on text, mean nothing."""
    return folder.provenance.get(KIND) != "lmexp.objectives.RewardModel"


def _scores(folder: RunFolder, record: Metrics) -> str:
    from lmexp.loggers.terminal import format_scores

    return format_scores({key: value for key, value in record.items() if _writes(folder) or key not in OF_TEXT})


def _first_bad_step(run: RunResult) -> int:
    """A run ends only after several steps in a row whose gradients are not finite."""
    folder = RunFolder(run.path)
    if run.metrics and run.metrics[-1].get("train/grad_norm") is None:
        return max(folder.provenance["step"], run.step - folder.config["train"]["max_skipped_steps"]) + 1
    return run.step


def _next_commands(folder: RunFolder, steps: int) -> list[str]:
    """After the built-in data, how to leave it; after any other, what to do with the model."""
    nearby = folder.path.is_relative_to(Path.cwd())
    path = shlex.quote(str(folder.path.relative_to(Path.cwd()) if nearby else folder.path))
    generate = f'generate {path} --prompt "..."' + (" --chat" if folder.provenance.get("chat") else "")
    if folder.config["data"]["_target_"] == "lmexp.data.Stdlib":
        return [generate, f"reproduce {path}", "data=text data.path=YOUR_FILE", "-m optimizer.lr=0.01,0.02 seed=0,1"]
    return [*[generate] * _writes(folder), f"export {path} NEW_FOLDER", f"fork {path} train.steps={2 * steps}"]


def _show_sample(folder: RunFolder) -> None:
    from lmexp.models import generate_text

    config = folder.config
    latest = list_checkpoints(folder.checkpoints_path)[-1].path
    size = max(sum(file.stat().st_size for file in latest.iterdir()), 4 * folder.provenance["parameters"]["total"])
    if not config["run"]["sample_tokens"] or size > SAMPLE_LIMIT_BYTES:
        return
    try:
        model, tokenizer = load_model(str(folder.path), ["hw=cpu"])
        (prompt,) = tokenizer.encode(["\n"])
        text = generate_text(model, tokenizer, prompt.tolist(), max_tokens=config["run"]["sample_tokens"])
    except (UserError, RunError) as error:
        warn(f"No sample: {error}")
        return
    if text.strip():
        say("\nSample:\n" + textwrap.indent(printable(text).strip("\n"), "  | ", lambda line: True))
