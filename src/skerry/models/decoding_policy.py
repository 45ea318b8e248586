"""The engine's copy of the policy."""

from skerry.models.loading import ModelSpec
from skerry.models.policy import Policy


class DecodingPolicy(Policy):
    """A policy that only samples."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.freeze()

    load_weights = Policy.write
    free_derived_weights = Policy.forget
