"""What engines get from the trainer. On several ranks all are asked together, and the first one's answer counts."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from skerry.attention.prefix_tree import PrefixTree
from skerry.models.loading import ModelSpec
from skerry.models.policy import Packed, Policy
from skerry.training import export
from skerry.training.distributed.ranks import ALONE, Ranks, full_tensor

PART_BYTES = 2**26


class WeightSender:
    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self._policy, self._ranks = policy, ranks
        self._senders: dict[str, Any] = {}

    def write_part(self, start: int, path: Path) -> int:
        """Some of the trained tensors, from the one at `start` on. Returns how many."""
        found, size = {}, 0
        for name, tensor in list(self._policy.weights())[start:]:
            found[name] = full_tensor(tensor).cpu().contiguous()
            if (size := size + 4 * tensor.numel()) >= PART_BYTES:
                break
        if not self._ranks.index:
            save_file(found, path)
        return len(found)

    def save_model(self, folder: Path, precision: str) -> None:
        export.save_model(self._policy.model, folder, precision, self._ranks, tied_twice=True)

    def save_adapter(self, folder: Path) -> None:
        export.save_adapter(self._policy, folder, self._ranks)

    @torch.no_grad()
    def logprobs(self, ids: list[int]) -> list[float]:
        """Of each token after the first."""
        tokens = np.array(ids)
        return self._policy(Packed(PrefixTree([tokens[:-1]]), np.arange(len(ids) - 1), tokens[1:], {}), 1.0)[0].tolist()

    def send(self, url: str, precision: str, workers: int, reconnect: bool, seconds: float) -> None:
        """To a vLLM server, by vLLM's own NCCL transfer."""
        from vllm.distributed import weight_transfer as transfer
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
        from vllm.utils.network_utils import get_ip, get_open_port

        model, device = self._policy.model, self._policy.device

        class Source(transfer.WeightSource):
            def __init__(self) -> None:
                self._listed = [transfer.ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in self]

            def metadata(self) -> list[Any]:
                return self._listed

            def __iter__(self) -> Iterator[tuple[str, Tensor]]:
                for part in export.parts(model, PART_BYTES):
                    tensors = revert_weight_conversion(model, dict(export.gathered(model, part, precision)))
                    yield from ((name, tensor.to(device)) for name, tensor in tensors.items())

        if reconnect or url not in self._senders:
            if stale := self._senders.pop(url, None):
                stale.shutdown()
            address = "127.0.0.1" if urlsplit(url).hostname in ("127.0.0.1", "localhost") else get_ip()
            meeting = NCCLTrainerInitInfo(address, get_open_port(), 1 + workers, rank=self._ranks.index)
            client = transfer.HTTPVLLMWeightSyncClient(url, seconds)
            self._senders[url] = transfer.WeightTransferTrainerFactory.trainer_init(
                meeting, client=client, source=Source()
            )
        self._senders[url].send_weights()


class Untrained:
    """Stands in for the trainer when a model is only evaluated. It stays on the CPU, since servers have the GPUs."""

    def __init__(self, spec: ModelSpec) -> None:
        self._outlet = WeightSender(Policy(dataclasses.replace(spec, device="cpu", precision="fp32")), ALONE)

    def outlet(self, method: str, *args: Any) -> Any:
        return getattr(self._outlet, method)(*args)
