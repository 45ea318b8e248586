"""The run's limit on a context, against what its servers hold. An episode is never cut at a server's size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from skerry.engines.remote.replica import Replica
from skerry.errors import UsageError

RESERVED_TOKENS = 8  # SGLang keeps a few of any context that it is given for itself


@dataclass(frozen=True)
class ContextLimit:
    """`tokens` is rollout.max_context_tokens if that `is_given`, and otherwise the model's own limit."""

    tokens: int
    is_given: bool

    def settle(self, replicas: Sequence[Replica], notice: Callable[[str], None]) -> int:
        """The limit for episodes, once the servers are up.

        A limit that was asked for must fit. The model's own seldom fits a GPU, and few runs come near it.
        """
        smallest = min(replicas, key=lambda replica: replica.context_tokens)
        if smallest.context_tokens + RESERVED_TOKENS >= self.tokens:
            return min(smallest.context_tokens, self.tokens)
        if self.is_given:
            raise UsageError(self.shortfall(smallest))
        notice(f"The run will stop if an episode outgrows its server. {self.shortfall(smallest)}")
        return self.tokens

    def shortfall(self, replica: Replica) -> str:
        source = "rollout.max_context_tokens" if self.is_given else "the model's context"
        return (
            f"The server at {replica.server.url} holds {replica.context_tokens} tokens, but {source} is {self.tokens}. "
            f"Set rollout.max_context_tokens = {replica.context_tokens}, or give the server a longer context."
        )
