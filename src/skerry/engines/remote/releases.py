"""The trainer's weights, made ready for servers."""

import secrets
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.config import EngineConfig
from skerry.engines.remote.replica import Release
from skerry.engines.remote.server import Server
from skerry.engines.weights import Weights
from skerry.errors import RunError, SkerryError
from skerry.models.loading import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROBE = "The ferry left the harbour at 7, and 19 of its 240 passengers asked why the sea was green that day."
PROBE_TOKENS = 32


def sends_adapter(config: EngineConfig, spec: ModelSpec) -> bool:
    """Whether servers get the adapter alone, in place of the merged model.

    vLLM and SGLang add an adapter's change to each layer's rounded output, which in bf16 erases most of a small one.
    And their own base is not quantized as the trainer's is.
    """
    return bool(spec.lora) and not spec.is_4bit and (spec.precision == "fp32" or config.transfer == "adapter")


class Releases:
    """Makes each version of the policy into what servers load: a folder, or a transfer."""

    def __init__(self, config: EngineConfig, folder: Path, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config = config
        self._folder = folder
        self._precision = spec.precision
        self._sends_adapter = sends_adapter(config, spec)
        self._probe: list[int] = tokenizer.encode(PROBE)[:PROBE_TOKENS]
        self._newest: Path | None = None

    async def make(self, weights: Weights, version: int) -> Release:
        # Never the same twice, or a server could be taken to hold weights that a resume has voided.
        label = f"skerry-{version}-{secrets.token_hex(4)}"
        probe = self._probe, await weights.logprobs(self._probe)

        async def send(server: Server, is_new: bool) -> None:
            workers = (await server.ask("/get_world_size"))["world_size"]
            await weights.send(server.url, self._precision, workers, is_new, self._config.timeout)

        if self._config.transfer == "nccl" and not self._sends_adapter:
            return Release(label, version, send=send, probe=probe)
        self._newest = self._folder / label
        try:
            if self._sends_adapter:
                await weights.save_adapter(self._newest)
            else:
                await weights.save_model(self._newest, self._precision)
        except SkerryError:
            raise
        except Exception as error:
            raise RunError(f"The engine's weights could not be written to {self._folder}: {error}") from error
        model, adapter = (None, str(self._newest)) if self._sends_adapter else (str(self._newest), None)
        return Release(label, version, model, adapter, probe=probe)

    def prune(self, everything: bool = False) -> None:
        """Delete the releases' folders. The newest stays for replicas that come back."""
        for path in self._folder.glob("skerry-*"):
            if everything or path != self._newest:
                shutil.rmtree(path, ignore_errors=True)
