"""A server that speaks SGLang's protocol over the embedded engine. It starts in seconds, so CI can kill it.

`make test-vllm` and `make test-sglang` run the same tests on the real servers.
"""

import argparse
import asyncio
import dataclasses
import sys
from pathlib import Path

import torch
from aiohttp import web

from skerry.config import EngineConfig, LoraConfig
from skerry.engines.embedded.batcher import Batcher
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec, load_tokenizer
from skerry.models.policy import Policy
from skerry.training.distributed.ranks import ALONE
from skerry.training.weight_sender import WeightSender


async def serve(stack, server):
    """In this process, until `stack` closes. Returns the [engine] section for it."""
    app = web.Application()
    app.router.add_route("*", "/{path}", server.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return {"backend": "sglang", "urls": [f"http://127.0.0.1:{runner.addresses[0][1]}"]}


def as_python(folder):
    """What to give as engine.python."""
    path = Path(folder, "stand-in")
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    path.chmod(0o755)
    return str(path)


class StandIn:
    def __init__(self, model, context_tokens=4090):
        self.context_tokens = context_tokens
        self.tokenizer, self.label, self.replies, self.added = load_tokenizer(model), "default", {}, {}
        self.use(ModelSpec(model))

    def use(self, spec):
        self.spec, self.core = spec, Batcher(spec, EngineConfig(cache_tokens=8192), self.tokenizer)
        self.scorer = WeightSender(Policy(spec), ALONE)

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/generate":
                return web.json_response({"meta_info": await self.generate(body)})
            case "/abort_request":
                self.advance([])
                for key, generation in list(self.core._generations.items()):
                    self.replies.pop(key).set_result((generation.tokens, generation.logprobs, "abort"))
                    self.core._remove(generation)
            case "/update_weights_from_disk":
                self.use(ModelSpec(body["model_path"]))
            case "/load_lora_adapter" | "/unload_lora_adapter":
                self.use(
                    dataclasses.replace(self.spec, lora="lora_path" in body and LoraConfig(adapter=body["lora_path"]))
                )
            case "/update_weight_version":
                self.label = body["new_version"]
        return web.json_response({"weight_version": self.label, "max_req_input_len": self.context_tokens})

    async def generate(self, body):
        given, ids, key = body["sampling_params"], body["input_ids"], object()
        if body["logprob_start_len"] == 0:
            return {"input_token_logprobs": [[None], *([x] for x in self.scorer.logprobs(ids))]}
        how = (given["max_new_tokens"], given["temperature"], max(given["top_k"], 0) or None, given["top_p"])
        stops = frozenset([*given["stop_token_ids"], self.tokenizer.eos_token_id]), tuple(given["stop"])
        self.added[key] = Request(ids, Sampling(*how, given["repetition_penalty"], *stops), given["sampling_seed"])
        self.replies[key] = reply = asyncio.get_running_loop().create_future()
        if len(self.replies) == 1:
            self.pump = asyncio.create_task(self.run())
        try:
            tokens, logprobs, finish = await reply
        except asyncio.CancelledError:
            self.replies.pop(key, None)
            self.advance([key])
            raise
        scored = list(zip(logprobs, tokens[len(ids) :], strict=True))
        return {"output_token_logprobs": scored, "finish_reason": {"type": finish}}

    async def run(self):
        while self.replies:
            self.advance([])
            await asyncio.sleep(0)

    def advance(self, cancelled):
        added, self.added = self.added, {}
        for key, turn in self.core.step(added, cancelled).items():
            if (reply := self.replies.pop(key, None)) and not reply.done():
                reply.set_result((turn.context + turn.ids, turn.logprobs, turn.finish))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model-path")
    parser.add_argument("--port", type=int)
    options = parser.parse_known_args()[0]
    torch.set_num_threads(1)
    app = web.Application()
    app.router.add_route("*", "/{path}", StandIn(options.model_path).handle)
    web.run_app(app, host="127.0.0.1", port=options.port, handler_cancellation=True)
