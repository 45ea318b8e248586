"""A syncer and islands as real processes, and an island that is only a script."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

import aiohttp
import torch
from whole_runs import FORKS, changed, events, wait_until

import skerry
from skerry.config import loading
from skerry.engines.remote.launch import free_port
from skerry.islands import codec
from skerry.run.island_setup import shared_settings

TOKEN = "a secret that is long enough"


def _run(command, settings, log, token):
    os.environ["SKERRY_TOKEN"] = token
    torch.set_num_threads(1)
    sys.stderr = open(log, "a", buffering=1)  # noqa: SIM115
    try:
        getattr(skerry, command)(settings)
    except skerry.SkerryError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


class Processes(contextlib.ExitStack):
    def __init__(self, settings, folder):
        super().__init__()
        self.settings, self.folder, self.port = settings, Path(folder), free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def syncer(self, **islands):
        starts = len(self.events("syncer", "run_started", "run_resumed"))
        process = self._start("syncer", "syncer", TOKEN, islands={"listen": f"127.0.0.1:{self.port}"} | islands)
        wait_until(lambda: len(self.events("syncer", "run_started", "run_resumed")) > starts or self._gone(process))
        return process

    def island(self, name, url=None, token=TOKEN, islands=None, **changes):
        return self._start(
            "train", name, token, islands={"syncer": url or self.url, "name": name} | (islands or {}), **changes
        )

    def events(self, name, *kinds):
        has_begun = (self.folder / name / "events.jsonl").exists()
        return [event for kind in kinds for event in events(self.folder / name, kind)] if has_begun else []

    def wait_for(self, kind, count=1, on="syncer", **fields):
        def found():
            matching = [event for event in self.events(on, kind) if event.items() >= fields.items()]
            return matching[count - 1 :]

        return wait_until(found)[0]

    def ended(self, *processes):
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _gone(self, process):
        assert process.is_alive(), self.log("syncer")

    def _start(self, command, name, token, **changes):
        settings = changed(self.settings, output=str(self.folder / name), **changes)
        process = FORKS.Process(target=_run, args=(command, settings, self.folder / f"{name}.log", token))
        process.start()
        self.callback(lambda: (process.kill(), process.join()))
        return process


class Scripted(contextlib.AsyncExitStack):
    """It speaks the protocol by hand, and trains nothing."""

    def __init__(self, pool, name, token=TOKEN):
        super().__init__()
        self._pool, self.name, self.session, self._pushes, self._seen = pool, name, None, 0, 0
        self._client = aiohttp.ClientSession(pool.url, headers={"Authorization": f"Bearer {token}"})
        self.push_async_callback(self._client.close)

    async def ask(self, method, path, **options):
        async with self._client.request(
            method, f"/{self.session}/{path}" if path != "join" else "/join", **options
        ) as reply:
            return reply.status, await (reply.json() if reply.content_type == "application/json" else reply.read())

    async def join(self, groups=2, **differences):
        settings = shared_settings(loading.load(self._pool.settings).for_training(False)) | differences
        hello = {"name": self.name, "island": self.name, "groups": groups, "settings": settings, "data": "tasks"}
        status, answer = await self.ask("POST", "join", json=hello)
        self.session, self._seen = answer["session"] if status == 200 else self.session, 0
        return status, answer

    async def lease(self, count):
        tasks = (await self.ask("POST", "lease", json={"seen": self._seen, "wanted": self._seen + count}))[1]["tasks"]
        self._seen += count
        return tasks

    async def push(self, content, tasks, round=0):
        self._pushes += 1
        self._commit = {"round": round, "step": self._pushes, "tasks": tasks, "dropped": []}
        self._commit["digest"] = hashlib.sha256(content).hexdigest()
        for offset in range(0, len(content), 2**18):
            if (answer := await self.ask("PUT", f"fragment/{offset}", data=content[offset : offset + 2**18]))[0] != 200:
                return answer
        return await self.commit()

    async def commit(self):
        return await self.ask("POST", f"commit/{self._pushes}", json=self._commit)


def encoded(changes, folder):
    """A push's bytes."""
    codec.write(path := Path(folder, "encoded"), {name: codec.encode(change) for name, change in changes.items()})
    return path.read_bytes()
