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
_OF_THEIR_WORLD = (TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
DEFAULT_PORT = 29500  # torchrun's
COMMANDS_LAUNCHER: ContextVar[str | None] = ContextVar("launcher", default=None)  # its --launcher


class Place(NamedTuple):
    """Among ranks that another program has started. Rank 0 listens at the address."""

    rank: int
    size: int
    host: str
    port: int

    @property
    def is_on_loopback(self) -> bool:
        """Whether all ranks are on this machine. A host's own name does not count: others resolve it differently."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _number(environment: Mapping[str, str], name: str) -> int:
    if not (text := environment.get(name, "").strip()).isdecimal():
        raise InputError(f"{name} is {repr(text)[:40] if text else 'not set'}; set it to a whole number")
    return int(text)


def _first_node(nodes: str) -> str:
    """Of a Slurm list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def existing_place(launcher: str | None, environment: Mapping[str, str] = os.environ) -> Place | None:
    """None if we start the ranks. With no `launcher`, only torchrun's are joined."""
    if launcher is not None:
        require_choice("launcher", launcher, LAUNCHERS)
    if launcher == OWN or (launcher is None and TORCHRUN not in environment):
        return None
    names, host, port = ("RANK", "WORLD_SIZE"), "127.0.0.1", DEFAULT_PORT
    if "SLURM_STEP_NODELIST" in environment:
        host = _first_node(environment["SLURM_STEP_NODELIST"])
        job, step = (_number(environment, f"SLURM_{name}_ID") for name in ("JOB", "STEP"))
        port = 20000 + (97 * job + step) % 10000  # jobs and their steps may share a node
        names = names if "RANK" in environment else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    elif "RANK" not in environment:
        raise InputError("launcher external found no ranks; start under srun or torchrun, or set RANK and WORLD_SIZE")
    rank, size = (_number(environment, name) for name in names)
    if rank >= size:
        raise InputError(f"{names[0]} is {rank}, and {names[1]} only {size}; ranks count from 0")
    port = _number(environment, "MASTER_PORT") if "MASTER_PORT" in environment else port
    if not 0 < port < 1 << 16:
        raise InputError(f"MASTER_PORT is {port}; use 1 to 65535")
    return Place(rank, size, environment.get("MASTER_ADDR") or host, port)


def existing_ranks(launcher: str | None = None) -> int | None:
    return place.size if (place := existing_place(launcher)) else None


def take_for_command(launcher: str | None) -> None:
    """Also refuses an environment that describes no ranks."""
    if not existing_place(launcher) and not launcher and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        warn("each of srun's tasks starts ranks of its own; give --launcher external to use the tasks as ranks")
    COMMANDS_LAUNCHER.set(launcher)


def is_first_process() -> bool:
    """Ranks that another program has started all run the same command, and only the first prints and writes."""
    return not (place := existing_place(COMMANDS_LAUNCHER.get())) or not place.rank


def for_own_ranks(environment: Mapping[str, str], gpus: int) -> dict[str, str]:
    """Their environment. If this process is itself a rank, they are not of its world, and start at its GPU."""
    own = {name: value for name, value in environment.items() if name not in _OF_THEIR_WORLD}
    first = environment.get("LOCAL_RANK") or environment.get("SLURM_LOCALID") or "0"
    if gpus and first.isdecimal() and (shift := int(first) % gpus):
        named = environment.get("CUDA_VISIBLE_DEVICES")
        visible = named.split(",")[:gpus] if named else list(map(str, range(gpus)))
        own["CUDA_VISIBLE_DEVICES"] = ",".join(visible[shift:] + visible[:shift])
    return own


def keep_sockets_local() -> None:
    """Make gloo and NCCL listen on the loopback interface, unless the user has named another."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")


def require_ranks(needed: int, existing: int | None) -> None:
    if existing and needed > existing:
        flag = "--nproc-per-node" if TORCHRUN in os.environ else "their number"
        raise InputError(f"{needed} ranks are needed, but the launcher started {existing}; raise {flag}")
