"""Who starts the ranks, and what another launcher's environment says about this process."""

import ipaddress
import os
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from samesum.core.errors import InputError, require_choice, warn

OWN, EXTERNAL = LAUNCHERS = ("own", "external")
TORCHRUN = "TORCHELASTIC_RUN_ID"
_LAUNCHER_VARIABLES = (TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
DEFAULT_PORT = 29500  # torchrun's
COMMANDS_LAUNCHER: ContextVar[str | None] = ContextVar("launcher", default=None)  # the command's --launcher


class Place(NamedTuple):
    """This process's place among ranks that another program has started. Rank 0 listens at `host` and `port`."""

    rank: int
    size: int
    host: str
    port: int

    @property
    def is_on_loopback(self) -> bool:
        """Say whether all ranks are on this machine.

        A host's own name does not count, because other hosts resolve it differently.
        """
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _number(environment: Mapping[str, str], name: str) -> int:
    """Return an environment variable that must hold a whole number."""
    if not (text := environment.get(name, "").strip()).isdecimal():
        raise InputError(f"{name} is {repr(text)[:40] if text else 'not set'}; set it to a whole number")
    return int(text)


def _first_node(nodes: str) -> str:
    """Return the first node of a Slurm list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def existing_place(launcher: str | None, environment: Mapping[str, str] = os.environ) -> Place | None:
    """Return this process's place among ranks that another program started, or None if we start the ranks.

    If no `launcher` is named, only torchrun's ranks are joined.
    """
    if launcher is not None:
        require_choice("launcher", launcher, LAUNCHERS)
    if launcher == OWN or (launcher is None and TORCHRUN not in environment):
        return None
    names = ("RANK", "WORLD_SIZE")
    host, port = "127.0.0.1", DEFAULT_PORT
    if "SLURM_STEP_NODELIST" in environment:
        host = _first_node(environment["SLURM_STEP_NODELIST"])
        job = _number(environment, "SLURM_JOB_ID")
        step = _number(environment, "SLURM_STEP_ID")
        port = 20000 + (97 * job + step) % 10000  # jobs and their steps may share a node
        if "RANK" not in environment:
            names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    elif "RANK" not in environment:
        raise InputError("launcher external found no ranks; start under srun or torchrun, or set RANK and WORLD_SIZE")
    rank, size = (_number(environment, name) for name in names)
    if rank >= size:
        raise InputError(f"{names[0]} is {rank}, and {names[1]} only {size}; ranks count from 0")
    if "MASTER_PORT" in environment:
        port = _number(environment, "MASTER_PORT")
    if not 0 < port < 1 << 16:
        raise InputError(f"MASTER_PORT is {port}; use 1 to 65535")
    return Place(rank, size, environment.get("MASTER_ADDR") or host, port)


def existing_ranks(launcher: str | None = None) -> int | None:
    """Return how many ranks another program has started, or None if we start them."""
    return place.size if (place := existing_place(launcher)) else None


def take_for_command(launcher: str | None) -> None:
    """Set the launcher of the running command. An external one whose environment has no ranks is refused."""
    if not existing_place(launcher) and not launcher and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        warn("each of srun's tasks starts ranks of its own; give --launcher external to use the tasks as ranks")
    COMMANDS_LAUNCHER.set(launcher)


def is_first_process() -> bool:
    """Say whether this process prints and writes. External ranks all run the same command, so only rank 0 does."""
    return not (place := existing_place(COMMANDS_LAUNCHER.get())) or not place.rank


def for_own_ranks(environment: Mapping[str, str], gpus: int) -> dict[str, str]:
    """Return the environment for ranks that we start.

    If this process is itself a launcher's rank, they are no part of its world, and their GPUs start at its GPU.
    """
    child_environment = {name: value for name, value in environment.items() if name not in _LAUNCHER_VARIABLES}
    local_rank = environment.get("LOCAL_RANK") or environment.get("SLURM_LOCALID") or "0"
    if gpus and local_rank.isdecimal() and (shift := int(local_rank) % gpus):
        listed_gpus = environment.get("CUDA_VISIBLE_DEVICES")
        visible = listed_gpus.split(",")[:gpus] if listed_gpus else list(map(str, range(gpus)))
        child_environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[shift:] + visible[:shift])
    return child_environment


def keep_sockets_local() -> None:
    """Make gloo and NCCL listen on the loopback interface, unless the user has named another."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")


def require_ranks(needed: int, existing: int | None) -> None:
    """Refuse work that needs more ranks than an external launcher has started."""
    if existing and needed > existing:
        flag = "--nproc-per-node" if TORCHRUN in os.environ else "their number"
        raise InputError(f"{needed} ranks are needed, but the launcher started {existing}; raise {flag}")
