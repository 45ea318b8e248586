"""The [optimizer] section: AdamW and its learning-rate schedule."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from skerry.config.types import Section, ZeroToBelowOne, ZeroToOne


class OptimizerConfig(Section):
    """AdamW and its learning-rate schedule."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. The default is 1e-6 for RL, 1e-5 for RL with LoRA or for SFT, and 1e-4 for SFT with
    LoRA."""
    betas: Annotated[list[ZeroToBelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Adam's beta1 and beta2."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    state: Literal["fp32", "8bit"] = "fp32"
    """How Adam's two moments are held. "8bit" saves 6 of the 16 bytes that a trained parameter takes, and needs the
    extra `quantize`."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay of matrices. Biases and norms do not decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up: "constant" (not at all), "linear" or "cosine"."""
    min_lr_ratio: ZeroToOne = 0.0
    """The learning rate that the schedule falls towards, as a fraction of the peak."""
