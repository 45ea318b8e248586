"""Servers that Skerry starts itself. They end when it does, however it ends."""

import asyncio
import os
import re
import socket
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

from skerry.engines.remote.replica import Replica
from skerry.workers.descendants import MARK_VARIABLE
from skerry.workers.rpc import ProcessClient, WorkerDied, WorkerError

RESTARTS = 3
# A server has ranks of its own, and must not take itself for one of the trainer's.
TORCHRUN_VARIABLES = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(defaults: dict[str, str], gpus: list[int]) -> dict[str, str]:
    """A server's environment variables. Those that the user has set win over `defaults`."""
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    own = {name: value for name, value in os.environ.items() if not TORCHRUN_VARIABLES.fullmatch(name)}
    visible = own.get("CUDA_VISIBLE_DEVICES")
    chosen = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return loopback | defaults | own | {"CUDA_VISIBLE_DEVICES": chosen}


async def keep_running(
    replica: Replica, command: list[str], variables: dict[str, str], log: Path, fail: Callable[[str], Awaitable[object]]
) -> None:
    """Run a server. If it dies after it has worked, it is started again, a few times."""
    for _ in range(RESTARTS + 1):
        replica.has_come_up = False
        parent = await ProcessClient.start(_Parent)
        try:
            code = await parent.call(_Parent.run, command, variables, log)
            ending = f"ended with code {code}"
        except (WorkerDied, WorkerError) as error:
            ending = f"did not run: {str(error).strip().splitlines()[-1]}"
        finally:
            await asyncio.shield(parent.close())
        if not replica.has_come_up:
            break
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:]) if log.exists() else ""
    await fail(f"The server {ending}. The end of {log}:\n{tail}")


class _Parent:
    """A server's parent. The worker that it runs in kills all its descendants when the run's process goes."""

    def run(self, command: list[str], variables: dict[str, str], log: Path) -> int:
        variables = variables | {MARK_VARIABLE: os.environ[MARK_VARIABLE]}
        with log.open("ab") as file:
            return subprocess.run(command, env=variables, stdout=file, stderr=file, check=False).returncode
