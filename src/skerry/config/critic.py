"""The [critic] section: PPO's value model."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from skerry.config.types import Location, Section


class CriticConfig(Section):
    """PPO's value model. It exists only with `algorithm.estimator = "gae"`."""

    model: Location | None = None
    """The model that gets a value head. By default a copy of the starting policy, which with LoRA trains an adapter of
    its own. Another model needs the policy's vocabulary, and all its weights are trained."""
    lr: NonNegativeFloat = 1e-5
    """The critic's peak learning rate. Its other optimizer settings are those in `[optimizer]`."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps at the start in which only the critic is trained. The policy's learning-rate schedule starts
    after them."""
    clip: PositiveFloat = 0.2
    """The clip range of the value loss: how far a value may move from its estimate at the start of the step."""
