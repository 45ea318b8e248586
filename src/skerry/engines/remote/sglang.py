"""The client of SGLang's native server."""

from typing import Any

from skerry.engines.protocol import Sampling
from skerry.engines.remote.server import Launch, Piece, Server, ServerError


class Sglang(Server):
    """An SGLang server."""

    @staticmethod
    def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
        flags = [
            "-m",
            "sglang.launch_server",
            f"--model-path={launch.model}",
            f"--dtype={launch.dtype}",
            "--host=127.0.0.1",
            f"--port={launch.port}",
            "--sampling-defaults=openai",
            f"--admin-api-key={launch.key}",
            f"--tp-size={len(launch.gpus)}" if launch.gpus else "--device=cpu",
        ]
        if launch.context_tokens:
            flags.append(f"--context-length={launch.context_tokens}")
        if launch.shares_gpu:
            flags.append("--mem-fraction-static=0.3")
        if launch.lora_rank:
            flags += ["--enable-lora", f"--max-lora-rank={launch.lora_rank}", "--lora-target-modules", "all"]
        return flags, {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}

    async def connect(self) -> int:
        await self.ask("/ready")
        return int((await self.ask("/server_info"))["max_req_input_len"])

    async def check_temperature(self) -> None:
        # So hot, every token is about as likely as any other. Before the temperature, they would not be.
        logprobs = (await self.generate([1], Sampling(8, temperature=1000.0), seed=0)).logprobs
        if max(logprobs) - min(logprobs) > 0.5:
            advice = "Unset SGLANG_RETURN_ORIGINAL_LOGPROB."
            raise ServerError(f"its log-probs ignore the temperature. {advice}", is_refusal=True)

    async def generate(self, context: list[int], sampling: Sampling, seed: int) -> Piece:
        parameters = {
            "max_new_tokens": sampling.max_new_tokens,
            "min_new_tokens": 0,
            "n": 1,
            "sampling_seed": seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": sampling.stop,
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": False,  # it would switch the stop ids off too
            "skip_special_tokens": False,
            "no_stop_trim": True,
        }
        info = await self._generate(context, parameters, logprob_start=-1)
        ending = info["finish_reason"]
        was_aborted = ending["type"] == "abort"
        if was_aborted and ending.get("status_code"):
            raise ServerError(f"/generate was aborted: {ending['message']}")
        scored = info.get("output_token_logprobs") or []
        return Piece([token for _, token, *_ in scored], [logprob for logprob, *_ in scored], was_aborted)

    async def logprobs(self, ids: list[int]) -> list[float]:
        info = await self._generate(ids, {"max_new_tokens": 1, "temperature": 1.0}, logprob_start=0)
        return [logprob for logprob, *_ in info["input_token_logprobs"][1:]]

    async def abort(self) -> None:
        await self.ask("/abort_request", {"abort_all": True})

    async def load_model(self, path: str) -> None:
        await self.ask("/update_weights_from_disk", {"model_path": path})

    async def load_adapter(self, name: str, path: str) -> None:
        await self.ask("/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def unload_adapter(self, name: str) -> None:
        await self.ask("/unload_lora_adapter", {"lora_name": name})

    async def clear_cache(self) -> bool:
        await self.ask("/flush_cache?timeout=30", {})
        return True

    async def label(self) -> str:
        return (await self.ask("/model_info"))["weight_version"]

    async def _generate(self, ids: list[int], parameters: dict[str, Any], logprob_start: int) -> dict[str, Any]:
        """The answer's `meta_info`, which has the tokens with their log-probs."""
        body = {
            "input_ids": ids,
            "sampling_params": parameters,
            "return_logprob": True,
            "logprob_start_len": logprob_start,
        }
        if self.adapter:
            body["lora_path"] = self.adapter
        return (await self.ask("/generate", body))["meta_info"]
