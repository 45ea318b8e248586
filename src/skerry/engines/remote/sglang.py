"""SGLang's native server."""

from typing import Any

from skerry.engines.protocol import Sampling
from skerry.engines.remote.server import Launch, Piece, Server, ServerError


class Sglang(Server):
    @staticmethod
    def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
        flags = [
            *("-m", "sglang.launch_server", f"--model-path={launch.model}", f"--dtype={launch.dtype}"),
            *("--host=127.0.0.1", f"--port={launch.port}", "--sampling-defaults=openai"),
            f"--admin-api-key={launch.key}",
            f"--tp-size={len(launch.gpus)}" if launch.gpus else "--device=cpu",
        ]
        flags += [f"--context-length={launch.context_tokens}"] if launch.context_tokens else []
        flags += ["--mem-fraction-static=0.3"] if launch.shares_gpu else []
        if launch.lora_rank:
            flags += ["--enable-lora", f"--max-lora-rank={launch.lora_rank}", "--lora-target-modules", "all"]
        return flags, {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}

    async def connect(self) -> int:
        await self.ask("/ready")
        return int((await self.ask("/server_info"))["max_req_input_len"])

    async def check_temperature(self) -> None:
        # So hot, every token is about as likely as any other. Before the temperature, they would not be.
        logprobs = (await self.generate([1], Sampling(8, temperature=1000.0), 0)).logprobs
        if max(logprobs) - min(logprobs) > 0.5:
            raise ServerError(
                "its log-probs ignore the temperature. Unset SGLANG_RETURN_ORIGINAL_LOGPROB.", is_refusal=True
            )

    async def generate(self, context: list[int], sampling: Sampling, seed: int) -> Piece:
        parameters = {
            **dict(max_new_tokens=sampling.max_new_tokens, min_new_tokens=0, n=1, sampling_seed=seed),
            **dict(temperature=sampling.temperature, top_k=sampling.top_k or -1, top_p=sampling.top_p, min_p=0.0),
            **dict(repetition_penalty=sampling.repetition_penalty, presence_penalty=0.0, frequency_penalty=0.0),
            # Its ignore_eos would switch the stop ids off too.
            **dict(stop=sampling.stop, stop_token_ids=sorted(sampling.stop_ids), ignore_eos=False),
            **dict(skip_special_tokens=False, no_stop_trim=True),
        }
        facts = await self._generate(context, parameters, -1)
        scored, ending = facts.get("output_token_logprobs") or [], facts["finish_reason"]
        if ending["type"] == "abort" and ending.get("status_code"):
            raise ServerError(f"/generate was aborted: {ending['message']}")
        return Piece([entry[1] for entry in scored], [entry[0] for entry in scored], ending["type"] == "abort")

    async def logprobs(self, ids: list[int]) -> list[float]:
        facts = await self._generate(ids, {"max_new_tokens": 1, "temperature": 1.0}, 0)
        return [entry[0] for entry in facts["input_token_logprobs"][1:]]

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

    async def _generate(self, ids: list[int], parameters: dict[str, Any], score_from: int) -> Any:
        body = {"input_ids": ids, "sampling_params": parameters, "return_logprob": True}
        body |= {"logprob_start_len": score_from} | ({"lora_path": self.adapter} if self.adapter else {})
        return (await self.ask("/generate", body))["meta_info"]
