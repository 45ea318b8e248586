"""A stand-in for an SGLang server: its HTTP protocol over the embedded engine. It starts fast, so CI can kill it.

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
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec, load_tokenizer
from skerry.models.policy import Policy
from skerry.training.distributed.ranks import ALONE
from skerry.training.weight_sender import WeightSender

SCRIPT_NAME = "stand-in"


class StandIn:
    """The server's state and its handler of requests."""

    def __init__(self, model, context_tokens=4090):
        self._context_tokens = context_tokens
        self._tokenizer = load_tokenizer(model)
        self._label = "default"
        self._replies = {}  # by request id: a future of the sampled ids, their log-probs and the finish reason
        self._added = {}  # the requests that the core has yet to get
        self.use(ModelSpec(model))

    def use(self, spec):
        """Serve another model."""
        self._spec = spec
        self._core = BatchScheduler(spec, EngineConfig(cache_tokens=8192), self._tokenizer)
        self._scorer = WeightSender(Policy(spec), ALONE)

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/{path}", self._handle)
        return app

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/generate" if body["logprob_start_len"] == 0:
                return web.json_response({"meta_info": self._score(body["input_ids"])})
            case "/generate":
                return web.json_response({"meta_info": await self._generate(body)})
            case "/abort_request":
                self._abort()
            case "/update_weights_from_disk":
                self.use(ModelSpec(body["model_path"]))
            case "/load_lora_adapter":
                self.use(dataclasses.replace(self._spec, lora=LoraConfig(adapter=body["lora_path"])))
            case "/unload_lora_adapter":
                self.use(dataclasses.replace(self._spec, lora=None))
            case "/update_weight_version":
                self._label = body["new_version"]
        return web.json_response({"weight_version": self._label, "max_req_input_len": self._context_tokens})

    def _score(self, ids):
        logprobs = [None, *self._scorer.logprobs(ids)]
        return {"input_token_logprobs": [[logprob] for logprob in logprobs]}

    async def _generate(self, body):
        given = body["sampling_params"]
        sampling = Sampling(
            max_new_tokens=given["max_new_tokens"],
            temperature=given["temperature"],
            top_k=given["top_k"] if given["top_k"] > 0 else None,
            top_p=given["top_p"],
            repetition_penalty=given["repetition_penalty"],
            stop_ids=frozenset([*given["stop_token_ids"], self._tokenizer.eos_token_id]),
            stop=tuple(given["stop"]),
        )
        request_id = object()
        self._added[request_id] = Request(body["input_ids"], sampling, given["sampling_seed"])
        reply = self._replies[request_id] = asyncio.get_running_loop().create_future()
        if len(self._replies) == 1:
            self._stepping = asyncio.create_task(self._step_until_idle())

        try:
            ids, logprobs, finish = await reply
        except asyncio.CancelledError:
            self._replies.pop(request_id, None)
            self._step(cancelled=[request_id])
            raise
        return {"output_token_logprobs": list(zip(logprobs, ids, strict=True)), "finish_reason": {"type": finish}}

    def _abort(self):
        """Have each running request return what it has."""
        self._step()
        running = dict(self._core._sequences)
        for request_id, sequence in running.items():
            self._answer(request_id, sequence.to_turn("abort"))
        self._step(cancelled=list(running))

    async def _step_until_idle(self):
        while self._replies:
            self._step()
            await asyncio.sleep(0)

    def _step(self, cancelled=()):
        added, self._added = self._added, {}
        for request_id, turn in self._core.step(added, cancelled).items():
            self._answer(request_id, turn)

    def _answer(self, request_id, turn):
        reply = self._replies.pop(request_id, None)
        if reply and not reply.done():
            reply.set_result((turn.ids, turn.logprobs, turn.finish))


async def serve(stack, server):
    """Serve in this process until `stack` closes. Returns the [engine] section that uses it."""
    runner = web.AppRunner(server.app(), handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    _, port = runner.addresses[0]
    return {"backend": "sglang", "urls": [f"http://127.0.0.1:{port}"]}


def as_python(folder):
    """A program to give as `engine.python`, which starts the stand-in in place of SGLang."""
    path = Path(folder, SCRIPT_NAME)
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def is_named_by(server_settings):
    """Whether an [engine] section starts the stand-in, and not a real server."""
    return Path(server_settings["python"]).name == SCRIPT_NAME


def main(arguments):
    """Serve until killed. It takes SGLang's arguments, and ignores most."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model-path")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args(arguments)
    torch.set_num_threads(1)
    web.run_app(StandIn(options.model_path).app(), host="127.0.0.1", port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main(sys.argv[1:])
