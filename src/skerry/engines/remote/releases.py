"""The trainer's weights, made ready for servers."""

import secrets
import shutil
from pathlib import Path
from typing import Any

from skerry.config_engine import EngineConfig
from skerry.engines.remote.replica import Release
from skerry.engines.remote.server import Server
from skerry.engines.weights import Weights
from skerry.errors import RunError, SkerryError

PROBE = "The ferry left the harbour at 7, and 19 of its 240 passengers asked why the sea was green that day."
PROBE_TOKENS = 32


class Releases:
    def __init__(self, config: EngineConfig, folder: Path, precision: str, is_lora: bool, tokenizer: Any) -> None:
        self._config, self._folder, self._precision, self._is_lora = config, folder, precision, is_lora
        self._probe: list[int] = tokenizer.encode(PROBE)[:PROBE_TOKENS]
        self._newest: Path | None = None

    async def make(self, weights: Weights, version: int) -> Release:
        # Never the same twice, or a server could be taken to hold weights that a resume has voided.
        label = f"skerry-{version}-{secrets.token_hex(4)}"
        probe = self._probe, await weights.logprobs(self._probe)

        async def send(server: Server, is_new: bool) -> None:
            workers = (await server.ask("/get_world_size"))["world_size"]
            await weights.send(server.url, self._precision, workers, is_new, self._config.timeout)

        if self._config.transfer == "nccl" and not self._is_lora:
            return Release(label, version, send=send, probe=probe)
        self._newest = self._folder / label
        try:
            await weights.save(self._newest, self._precision)
        except SkerryError:
            raise
        except Exception as error:
            raise RunError(f"The engine's weights could not be written to {self._folder}: {error}") from error
        model, adapter = (None, str(self._newest)) if self._is_lora else (str(self._newest), None)
        return Release(label, version, model, adapter, probe=probe)

    def prune(self, everything: bool = False) -> None:
        """The newest stays for replicas that return."""
        for path in self._folder.glob("skerry-*"):
            if everything or path != self._newest:
                shutil.rmtree(path, ignore_errors=True)
