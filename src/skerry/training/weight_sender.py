"""The policy's weights on their way to an engine: `WeightSender` on each rank, and `TrainerWeights` in the run."""

import asyncio
import dataclasses
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from skerry.attention.prefix_tree import PrefixTree
from skerry.engines.weights import Prefill, Weights
from skerry.models.loading import ModelSpec
from skerry.models.matrices import Matrices
from skerry.models.policy import Packed, Policy
from skerry.training import export
from skerry.training.distributed.ranks import ALONE, Ranks, full_tensor
from skerry.training.models import can_reuse_prefix
from skerry.workers.rpc import RpcClient, ThreadClient

PART_BYTES = 2**26


class WeightSender:
    """One rank's side of a transfer of weights. All ranks are called together, and the first one's result counts."""

    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self._policy = policy
        self._ranks = ranks
        self._connections: dict[str, Any] = {}  # vLLM's senders, by their server's URL

    def lend(self) -> list[tuple[str, Tensor]]:
        """The trainer's own tensors, for an engine in the same process."""
        return list(self._policy.weights())

    def lend_matrices(self) -> Matrices:
        """Its large matrices, for such an engine to be built on."""
        return self._policy.trainable.matrices()

    def prefiller(self, most_tokens: int) -> Prefill | None:
        """`Policy.prefill`, for such an engine. A GPU's cache needs the memory that its activations would hold."""
        if self._policy.device.type != "cpu" or not can_reuse_prefix(self._policy, self._ranks):
            return None
        return lambda ids, images: self._policy.prefill(ids, images) if len(ids) <= most_tokens else None

    def write_part(self, start: int, path: Path) -> int:
        """Write some of the trained tensors, from the one at `start` on. Returns how many."""
        tensors = {}
        size = 0
        for name, tensor in list(self._policy.weights())[start:]:
            tensors[name] = full_tensor(tensor).cpu().contiguous()
            size += tensors[name].nbytes
            if size >= PART_BYTES:
                break
        if self._ranks.is_first:
            save_file(tensors, path)
        return len(tensors)

    def save_model(self, folder: Path, precision: str) -> None:
        """Write the model for a server, with its adapter merged in if it has one."""
        export.save_model(self._policy.trainable, folder, precision, self._ranks, tied_twice=True)

    def save_adapter(self, folder: Path) -> None:
        export.save_adapter(self._policy.trainable, folder, self._ranks)

    @torch.no_grad()
    def logprobs(self, ids: list[int]) -> list[float]:
        """The log-prob of each token after the first."""
        tokens = np.array(ids)
        packed = Packed(PrefixTree([tokens[:-1]]), np.arange(len(ids) - 1), tokens[1:], {})
        return self._policy(packed, 1.0).logprobs.tolist()

    def send(self, url: str, precision: str, workers: int, reconnect: bool, timeout: float) -> None:
        """Send the model to a vLLM server, by vLLM's own NCCL transfer."""
        if reconnect and url in self._connections:
            self._connections.pop(url).shutdown()
        if url not in self._connections:
            self._connections[url] = self._connect(url, precision, workers, timeout)
        self._connections[url].send_weights()

    def _connect(self, url: str, precision: str, workers: int, timeout: float) -> Any:
        from vllm.distributed import weight_transfer as transfer
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
        from vllm.utils.network_utils import get_ip, get_open_port

        policy = self._policy

        class Source(transfer.WeightSource):
            def __init__(self) -> None:
                self._metadata = [transfer.ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self]

            def metadata(self) -> list[Any]:
                return self._metadata

            def __iter__(self) -> Iterator[tuple[str, Tensor]]:
                return _as_in_files(policy, precision)

        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost")
        address = "127.0.0.1" if is_local else get_ip()
        rendezvous = NCCLTrainerInitInfo(address, get_open_port(), 1 + workers, rank=self._ranks.index)
        client = transfer.HTTPVLLMWeightSyncClient(url, timeout)
        return transfer.WeightTransferTrainerFactory.trainer_init(rendezvous, client=client, source=Source())


def _as_in_files(policy: Policy, precision: str) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors on the policy's device, with the names and shapes that they have in the model's files."""
    weights = export.FileWeights(policy.trainable, precision)
    for part, layout in enumerate(weights.layouts):
        for name, tensor in weights.tensors(part):
            yield name, tensor.to(policy.device, layout[name].dtype)


class TrainerWeights:
    """The `Weights` that an engine loads, taken from the ranks' `WeightSender`.

    The trainer prefills prefixes of at most `prefill_tokens`, since it keeps their activations.
    """

    def __init__(self, sender: RpcClient[WeightSender], prefill_tokens: int = 0) -> None:
        self._sender = sender
        self._prefill_tokens = prefill_tokens
        self.can_be_lent = sender.in_process

    async def lent(self) -> list[tuple[str, Tensor]]:
        return await self._sender.call(WeightSender.lend)

    async def prefiller(self) -> Prefill | None:
        return await self._sender.call(WeightSender.prefiller, self._prefill_tokens) if self._prefill_tokens else None

    async def in_parts(self, read: Callable[[Path], Awaitable[None]]) -> None:
        """Through a pipe, the tensors would take several times as long as through these files."""
        with tempfile.TemporaryDirectory(prefix="skerry-weights-") as folder:
            path = Path(folder, "part.safetensors")
            start = 0
            while count := await _finish_writing(self._sender.call(WeightSender.write_part, start, path)):
                await read(path)
                start += count

    async def save_model(self, folder: Path, precision: str) -> None:
        await _finish_writing(self._sender.call(WeightSender.save_model, folder, precision))

    async def save_adapter(self, folder: Path) -> None:
        await _finish_writing(self._sender.call(WeightSender.save_adapter, folder))

    async def send(self, url: str, precision: str, workers: int, reconnect: bool, timeout: float) -> None:
        await self._sender.call(WeightSender.send, url, precision, workers, reconnect, timeout)

    async def logprobs(self, ids: list[int]) -> list[float]:
        return await self._sender.call(WeightSender.logprobs, ids)


async def _finish_writing[Result](call: Coroutine[Any, Any, Result]) -> Result:
    """Await a call that writes into a folder. If this is cancelled, it still waits until the trainer is done.

    The caller removes the folder next. The first rank would then fail alone, and no checkpoint could follow.
    """
    writing = asyncio.create_task(call)
    try:
        return await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.gather(writing, return_exceptions=True)
        raise


async def untrained_weights(spec: ModelSpec, executor: Executor) -> Weights:
    """The weights of a model that is only evaluated. It is loaded on the CPU, since the servers have the GPUs."""
    on_cpu = dataclasses.replace(spec, device="cpu", precision="fp32")
    sender = await ThreadClient.start(executor, lambda: WeightSender(Policy(on_cpu), ALONE))
    return TrainerWeights(sender)
