"""The [lora] section: training an adapter in place of the whole model."""

from typing import Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from skerry.config.types import Location, Section, as_list


class LoraConfig(Section):
    """Train a LoRA adapter and keep the model's own weights frozen. Set `rank` or `adapter` to turn it on."""

    rank: PositiveInt | None = None
    """The rank of a new adapter (peft's `r`)."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by `alpha / rank`."""
    targets: list[str] = []
    """The names of the linear layers to adapt, such as "q_proj". By default, or with "all-linear", all linear
    layers in the decoder."""
    experts: bool = False
    """In a mixture of experts, also give each expert an adapter of this rank (peft's `target_parameters`)."""
    base: Literal["full", "4bit"] = "full"
    """How the frozen weights are held: "full" in the run's precision, or "4bit" in NF4 as in QLoRA, which needs the
    extra `quantize`. Embeddings, the output head and a vision tower are never quantized. For `adapter`, the default is
    the base that it was trained on."""
    adapter: Location | None = None
    """The folder or hub id of a peft adapter to continue training. It brings its own rank, alpha and targets."""

    _accept_single_value = field_validator("targets", mode="before")(as_list)

    @property
    def is_on(self) -> bool:
        """Whether the run trains an adapter."""
        return bool(self.rank or self.adapter)

    @model_validator(mode="after")
    def _require_rank_or_adapter(self) -> Self:
        if not self.is_on and (self.targets or any(map(self.differs_from_default, ("alpha", "experts", "base")))):
            raise ValueError("give lora.rank too, or the whole model would be trained")
        return self
