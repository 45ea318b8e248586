"""What Skerry needs of a server. Each kind spells it in its own HTTP calls."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import aiohttp

from skerry.engines.protocol import Sampling


class ServerError(Exception):
    """A call has failed. It `is_refusal` if the server is there and will not do it, so that a retry is of no use."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class Piece(NamedTuple):
    """What one call sampled."""

    ids: list[int]
    logprobs: list[float]
    was_aborted: bool


@dataclass(frozen=True)
class Launch:
    """What a server that Skerry starts is told."""

    model: str
    dtype: str
    port: int
    context_tokens: int | None  # without it, the server takes the model's, or as many as its memory holds
    lora_rank: int | None
    gpus: list[int]
    shares_gpu: bool
    transfer: Literal["folder", "nccl"] | None  # how whole models will reach it, if any will
    key: str


class Server(ABC):
    """The client of one server. To add a kind, subclass this and list it in run/servers.py and config/engine.py."""

    def __init__(self, url: str, client: aiohttp.ClientSession) -> None:
        self.url = url.rstrip("/")
        self._client = client
        self.adapter: str | None = None  # that requests name

    @staticmethod
    @abstractmethod
    def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
        """How to start one: the arguments for Python, and environment variables."""

    @abstractmethod
    async def connect(self) -> int:
        """Check that it is up. Returns the most tokens in a prompt and its reply."""

    @abstractmethod
    async def check_temperature(self) -> None:
        """Raises if its log-probs are known to be those from before the temperature."""

    @abstractmethod
    async def generate(self, context: list[int], sampling: Sampling, seed: int) -> Piece:
        """Sample. Every sampling field is sent, so that no default of the server's or the model's applies."""

    @abstractmethod
    async def logprobs(self, ids: list[int]) -> list[float]:
        """The log-prob of each token after the first."""

    @abstractmethod
    async def abort(self) -> None:
        """Make each running request return what it has."""

    @abstractmethod
    async def load_model(self, path: str) -> None: ...

    @abstractmethod
    async def load_adapter(self, name: str, path: str) -> None: ...

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def clear_cache(self) -> bool:
        """Drop its KV cache. False if requests still hold some of it."""

    @abstractmethod
    async def label(self) -> str:
        """The label of the weights that it holds. A restart loses both."""

    async def set_label(self, label: str) -> None:
        await self.ask("/update_weight_version", {"new_version": label})

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or without one GET. Returns the answer's JSON or its text."""
        try:
            async with self._client.request("GET" if body is None else "POST", self.url + path, json=body) as response:
                text = await response.text(errors="replace")
                if response.status != 200:
                    raise ServerError(f"{path} answered {response.status}: {text:.300}", response.status < 500)
                return json.loads(text) if response.content_type == "application/json" else text
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(f"{path}: {str(error) or type(error).__name__}") from None
