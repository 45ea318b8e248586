"""Models and tokenizers from transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from skerry import private_apis
from skerry.config import LoraConfig
from skerry.errors import UsageError, first_line, is_out_of_memory, suggestion
from skerry.workers.allocator import outside_the_heap

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
UNSTATED_CONTEXT = 2**20  # for a model that has no limit of its own, such as one without position embeddings


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load a model, in any process."""

    name: str
    device: str = "cpu"
    precision: str = "fp32"
    max_context_tokens: int | None = None
    vision: dict[str, Any] | None = None  # the processor's settings, if the model is to see images
    lora: LoraConfig | None = None
    seed: int = 0  # of a new adapter
    setting: str = "model"  # that names it
    share: tuple[int, int] | None = None  # this rank and their number, if the model is to be sharded
    kernels: Literal["auto", "torch"] = "auto"

    @property
    def context_tokens(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self.max_context_tokens or UNSTATED_CONTEXT

    def saved_in(self, checkpoint: Path) -> "ModelSpec":
        if self.lora:
            return replace(self, lora=LoraConfig(adapter=str(checkpoint)))
        return replace(self, name=str(checkpoint))


def choose_device(device: str, setting: str = "device") -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise UsageError(f'{setting} = "{device}", but torch sees {torch.cuda.device_count()} GPUs.')
    return device


def choose_precision(precision: str, device: str) -> str:
    """`auto` is bf16 only where the hardware multiplies it: emulated, it is several times slower than fp32."""
    if precision != "auto":
        return precision
    if device == "cpu":
        native = private_apis.cpu_has_native_bf16()
    else:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp32"


def choose_vision(vision: bool | None, has_images: bool, name: str, config: Any) -> bool:
    can_see = hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if (vision or has_images) and not (can_see and vision is not False):
        cause = "vision = false" if can_see else f'model = "{name}" is not a vision-language model'
        raise UsageError(f"{'The tasks have images' if has_images else 'vision = true'}, but {cause}.")
    return can_see and bool(vision or has_images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)


@contextmanager
def _loading(name: str, what: str, setting: str) -> Iterator[None]:
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(
            f'{setting} = "{name}": cannot load its {what}. '
            f"It must be a folder or a hub id of a causal language model. ({first_line(error)})"
        ) from error


def load_config(name: str, setting: str = "model") -> Any:
    with _loading(name, "config", setting):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str, setting: str = "model") -> Any:
    with _loading(name, "tokenizer", setting):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without tokenizer files, transformers builds one that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return tokenizer


def load_processor(spec: ModelSpec) -> Any:
    if spec.vision is None:
        return None
    with _loading(spec.name, "image processor", spec.setting):
        processor = transformers.AutoProcessor.from_pretrained(spec.name, trust_remote_code=False, **spec.vision)
    known = {*vars(processor), *dir(processor.image_processor)}
    if unknown := spec.vision.keys() - known:
        raise UsageError(f'processor_kwargs: the processor has no "{min(unknown)}".{suggestion(min(unknown), known)}')
    return processor


def load_stop_ids(name: str, config: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that ends a reply. Nothing else of the model's generation config is ever used."""
    try:
        generation = GenerationConfig.from_pretrained(name)
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    ids = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return frozenset(token for token in [*ids, tokenizer.eos_token_id] if token is not None)


def context_limit(config: Any, wanted: int | None) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if wanted and positions and wanted > positions:
        raise UsageError(f"rollout.max_context_tokens = {wanted}, but the model has {positions} positions.")
    return wanted or positions


@outside_the_heap()
def load_model(spec: ModelSpec) -> Any:
    """The model in fp32, and in eval mode for good: with dropout, the trainer would not score what was sampled."""
    model = _read_share(spec, *spec.share) if spec.share else _read(spec)
    # Sharding moves the layers, one at a time.
    staying = {module for layer in decoder_layers(model).values() for module in layer.modules() if spec.share}
    for module in (module for module in model.modules() if module not in staying):
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            # A copy, because tensors mapped from a file are unaligned, which changes rounding on a CPU.
            tensor.data = tensor.data.to(spec.device, copy=True)
    return model.eval()


def skeleton(spec: ModelSpec) -> Any:
    """The model's shapes, without its weights."""
    return _read(spec, "meta")


def decoder_layers(model: Any) -> dict[str, Any]:
    inside = {*model.get_decoder().modules()}
    return {name: m for name, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer) and m in inside}


def _read(spec: ModelSpec, device_map: Any = None) -> Any:
    softcaps = getattr(load_config(spec.name).get_text_config(), "attn_logit_softcapping", None)
    with _loading(spec.name, "weights", spec.setting):
        model, report = (AutoModelForCausalLM if spec.vision is None else AutoModelForImageTextToText).from_pretrained(
            spec.name,
            dtype=torch.float32,
            device_map=device_map,
            attn_implementation="eager" if softcaps else None,  # sdpa cannot soft-cap
            trust_remote_code=False,
            use_kernels=False,  # they are code from the hub too
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"{min(report['missing_keys'])} is missing, and would be random")
    return model


def _read_share(spec: ModelSpec, index: int, count: int) -> Any:
    """Every `count`th layer. The others' tensors have their shapes, but take no memory."""
    skipped: list[str] = []
    for number, (prefix, layer) in enumerate(decoder_layers(skeleton(spec)).items()):
        if number % count != index:
            skipped += [name for name, _ in [*layer.named_parameters(prefix), *layer.named_buffers(prefix)]]
    model = _read(spec, private_apis.device_map_that_skips(skipped))
    private_apis.check_skipped(model, skipped)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                empty = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                setattr(module, name, nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty)
    return model
