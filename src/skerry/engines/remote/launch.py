"""Servers that Skerry starts itself. They end when it does, however it ends."""

import asyncio
import os
import re
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

from skerry.engines.remote.replica import Replica
from skerry.workers.descendants import MARK_VARIABLE
from skerry.workers.rpc import ProcessClient, WorkerDied, WorkerError

RESTARTS = 3
# A server has ranks of its own, and must not take itself for one of the trainer's.
TORCHRUNS = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(defaults: dict[str, str], gpus: list[int]) -> dict[str, str]:
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    own = {name: value for name, value in os.environ.items() if not TORCHRUNS.fullmatch(name)}
    visible = own.get("CUDA_VISIBLE_DEVICES")
    chosen = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return loopback | defaults | own | {"CUDA_VISIBLE_DEVICES": chosen}


async def keep_running(
    replica: Replica, command: list[str], variables: dict[str, str], log: Path, fail: Callable[[str], object]
) -> None:
    """One that dies after it has worked is started again."""
    for _ in range(RESTARTS + 1):
        replica.capacity = 0
        host = await ProcessClient.start(_Parent)
        try:
            ending = f"ended with code {await host.call_by_name('run', command, variables, log)}"
        except (WorkerDied, WorkerError) as error:
            ending = f"did not run: {str(error).strip().splitlines()[-1]}"
        finally:
            await asyncio.shield(host.close())
        if not replica.capacity:
            break
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:]) if log.exists() else ""
    fail(f"The server {ending}. The end of {log}:\n{tail}")


class _Parent:
    """The worker that this runs in kills all its descendants when the run's process goes."""

    def run(self, command: list[str], variables: dict[str, str], log: Path) -> int:
        variables = variables | {MARK_VARIABLE: os.environ[MARK_VARIABLE]}
        with log.open("ab") as file:
            return subprocess.run(command, env=variables, stdout=file, stderr=file, check=False).returncode
