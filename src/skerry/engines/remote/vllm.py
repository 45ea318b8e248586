"""The client of vLLM's OpenAI-style server. Only its development mode has the calls for weights and the cache."""

from typing import Any

from skerry.engines.protocol import Sampling
from skerry.engines.remote.server import Launch, Piece, Server, ServerError

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that it accepts
# On a CPU it never reloads a tied head. Untied, the head is missing at first, and comes with the first load.
UNTIED = [
    '--hf-overrides={"tie_word_embeddings": false}',
    '--model-loader-extra-config={"enable_weights_track": false}',
]


class Vllm(Server):
    """A vLLM server."""

    @staticmethod
    def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
        flags = [
            "-m",
            "vllm.entrypoints.openai.api_server",
            f"--model={launch.model}",
            f"--dtype={launch.dtype}",
            "--host=127.0.0.1",
            f"--port={launch.port}",
            f"--max-model-len={launch.context_tokens or -1}",
            "--logprobs-mode=processed_logprobs",
            "--generation-config=vllm",
            "--disable-uvicorn-access-log",
        ]
        if launch.gpus:
            flags.append(f"--tensor-parallel-size={len(launch.gpus)}")
        else:
            # On a CPU, a request with a seed crashes it if the prompt is prefilled in chunks.
            flags += ["--enforce-eager", "--no-enable-chunked-prefill"]
            if launch.transfer:
                flags += UNTIED
        if launch.shares_gpu:
            flags.append("--gpu-memory-utilization=0.3")
        if launch.transfer == "nccl":
            flags.append('--weight-transfer-config={"backend": "nccl"}')
        if rank := launch.lora_rank:
            max_rank = min((limit for limit in LORA_RANKS if limit >= rank), default=rank)
            flags += ["--enable-lora", f"--max-lora-rank={max_rank}"]
        variables = {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_KVCACHE_SPACE": "2",
        }
        return flags, variables

    async def connect(self) -> int:
        models = (await self.ask("/v1/models"))["data"]
        base = next(model for model in models if not model.get("parent"))
        self._model = base["id"]
        try:
            await self.label()
        except ServerError as error:
            advice = " Start it with VLLM_SERVER_DEV_MODE=1." if error.is_refusal else ""
            raise ServerError(f"{error}{advice}", error.is_refusal) from None
        return int(base["max_model_len"])

    async def check_temperature(self) -> None:
        # After processing, the one token that top-k 1 leaves has a log-prob of 0. Unprocessed, few would.
        if min((await self.generate([1], Sampling(4, top_k=1), 0)).logprobs) < 0:
            advice = "Start it with --logprobs-mode processed_logprobs."
            raise ServerError(f"its log-probs ignore the temperature. {advice}", is_refusal=True)

    async def generate(self, context: list[int], sampling: Sampling, seed: int) -> Piece:
        choice = await self._complete(
            context,
            max_tokens=sampling.max_new_tokens,
            min_tokens=0,
            n=1,
            seed=seed,
            watermarking=False,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            min_p=0.0,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            stop=sampling.stop,
            stop_token_ids=sorted(sampling.stop_ids),
            ignore_eos=True,
            skip_special_tokens=False,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            logprobs=0,
        )
        logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
        return Piece(choice["token_ids"] or [], logprobs, choice["finish_reason"] == "abort")

    async def logprobs(self, ids: list[int]) -> list[float]:
        places = (await self._complete(ids, max_tokens=1, prompt_logprobs=0))["prompt_logprobs"]
        return [place[str(token)]["logprob"] for place, token in zip(places[1:], ids[1:], strict=True)]

    async def abort(self) -> None:
        await self.ask("/abort_requests", {})

    async def load_model(self, path: str) -> None:
        await self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})

    async def load_adapter(self, name: str, path: str) -> None:
        await self.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})

    async def unload_adapter(self, name: str) -> None:
        await self.ask("/v1/unload_lora_adapter", {"lora_name": name})

    async def clear_cache(self) -> bool:
        return (await self.ask("/reset_prefix_cache", {}))["success"]

    async def label(self) -> str:
        await self.ask("/health")
        return (await self.ask("/weight_info"))["weight_version"]

    async def _complete(self, ids: list[int], **fields: object) -> dict[str, Any]:
        body = {"model": self.adapter or self._model, "prompt": ids, "add_special_tokens": False, **fields}
        return (await self.ask("/v1/completions", body))["choices"][0]
