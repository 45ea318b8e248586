"""A request while the engine works on it."""

import random

from skerry.engines.protocol import Request
from skerry.kernels.common import Ints
from skerry.records import Finish, Turn


class Sequence:
    """A request's context, and the tokens that have been sampled for it so far.

    It has its own random stream, so its tokens do not depend on what runs beside it.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.context)  # the context, and then the sampled tokens
        self.logprobs: list[float] = []  # of the sampled tokens
        self.versions: list[int] = []  # of the policy that sampled each
        self.random = random.Random(request.seed)
        self.positions: Ints | None = None  # [3, context + 1], once a model with positions on a grid has needed them

    @property
    def max_tokens(self) -> int:
        """The length that `tokens` can reach."""
        return len(self.request.context) + self.request.sampling.max_new_tokens

    @property
    def sampled(self) -> int:
        """How many tokens have been sampled."""
        return len(self.logprobs)

    def append(self, token: int, logprob: float, version: int) -> None:
        """Add a token that the policy of this `version` has sampled."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)

    def to_turn(self, finish: Finish) -> Turn:
        context = self.request.context
        return Turn(context, self.tokens[len(context) :], self.logprobs, self.versions, finish)
