"""One command's rendezvous, from the first time that it is needed until the command ends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from lmexp.errors import RunError, UserError
from lmexp.hardware import Hardware
from lmexp.launch.rank_info import RankInfo, external_rank, launcher_rank
from lmexp.launch.rendezvous import PARTING_SECONDS, Rendezvous, Solo


@dataclass
class Session:
    hw: Mapping[str, Any]  # as far as it is known
    launchers: Solo | None = None


_open: list[Session] = []


@contextmanager
def session(hw: Mapping[str, Any]) -> Iterator[None]:
    """Whatever ends the outermost one also ends the command on the other nodes."""
    if _open:
        _open[0].hw = hw
        yield
        return
    _open.append(current := Session(hw))
    reason: BaseException | None = None
    try:
        yield
    except BaseException as error:
        reason = error
        raise
    finally:
        _open.clear()
        if current.launchers:
            current.launchers.leave(reason)
        elif isinstance(reason, UserError | RunError):
            _tell_of_early_refusal(current.hw, reason)


def meet(hardware: Hardware) -> Solo:
    """Within a session, and after the hardware has set the environment that torch loads with."""
    (current,) = _open
    if not current.launchers:
        info = launcher_rank(hardware)
        current.launchers = Solo()  # if meeting fails, there is nobody to tell
        if info.processes > 1:
            current.launchers = Rendezvous(info, hardware)
    return current.launchers


def is_leader() -> bool:
    """Whether this process is the one that speaks for a launch."""
    launchers = _open[0].launchers if _open else None
    return launchers.leads if launchers else (external_rank() or RankInfo()).rank == 0


def _tell_of_early_refusal(hw: Mapping[str, Any], refusal: Exception) -> None:
    """`hw` has not been checked, and may be the text of overrides."""
    with suppress(UserError, RunError, ValueError, TypeError):
        numbers: dict[str, Any] = {key: int(hw[key]) for key in ("nodes", "node_rank", "master_port") if key in hw}
        address = hw.get("master_addr")
        hardware = Hardware(**numbers, master_addr=None if address in (None, "null") else str(address))
        if (info := launcher_rank(hardware)).processes > 1:
            Rendezvous(info, replace(hardware, timeout_minutes=PARTING_SECONDS / 60)).leave(refusal)
