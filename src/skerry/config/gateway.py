"""The [gateway] section: the HTTP server through which `agent.run` can call the model."""

from typing import Annotated

from pydantic import Field, PositiveInt

from skerry.config.types import Address, Section


class GatewayConfig(Section):
    """The server that lets `agent.run` call the model with an OpenAI or Anthropic client."""

    listen: Address = "127.0.0.1:0"
    """The host and port that the gateway listens on. Port 0 takes any free port."""
    public_url: Annotated[str, Field(pattern=r"^https?://.+")] | None = None
    """The URL that agents are given for the gateway. Set it if they reach the gateway by another address than `listen`,
    for example from inside a container."""
    untrained_models: list[str] = []
    """Requests whose `model` matches one of these patterns, such as "*haiku*", are answered but not trained, and count
    as no turn. This is for an agent's side calls, such as one that makes a title."""
    ignored_fields: list[str] = []
    """More fields of a request that may have no effect. The gateway refuses a field that it does not know."""
    max_body_bytes: PositiveInt = 2**25
    """The size in bytes of the largest request that the gateway accepts."""
