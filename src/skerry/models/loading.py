"""Models and tokenizers in from transformers, and out again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from skerry.config_algorithm import LoraConfig
from skerry.errors import UsageError, first_line, suggestion
from skerry.runtime.allocator import outside_the_heap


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
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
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
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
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
    softcaps = getattr(load_config(spec.name).get_text_config(), "attn_logit_softcapping", None)
    with _loading(spec.name, "weights", spec.setting):
        model, report = (AutoModelForCausalLM if spec.vision is None else AutoModelForImageTextToText).from_pretrained(
            spec.name,
            dtype=torch.float32,
            attn_implementation="eager" if softcaps else None,  # sdpa cannot soft-cap
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"{min(report['missing_keys'])} is missing, and would be random")
    for parameter in model.parameters():
        # A copy, because tensors mapped from a file are unaligned, which changes rounding on a CPU.
        parameter.data = parameter.data.to(spec.device, copy=True)
    return model.to(spec.device).eval()


def save_model(
    model: Any, tokenizer: Any, folder: Path, template_kwargs: dict[str, Any], precision: str, processor: Any
) -> None:
    """Write a folder that plain transformers loads, and that renders chats as the run did."""
    generation, template = model.generation_config, tokenizer.chat_template
    state = None
    if precision == "bf16":
        cast = {id(parameter): parameter.detach().to("cpu", torch.bfloat16) for parameter in model.parameters()}
        state = {name: cast.get(id(tensor), tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    try:
        # transformers refuses to save many a generation config that it loads without complaint.
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder, state_dict=state)
        generation.to_json_file(folder / "generation_config.json")
        if template_kwargs and template:
            tokenizer.chat_template = _defaults(template_kwargs) + tokenizer.get_chat_template()
        if processor is not None:
            processor.chat_template = tokenizer.chat_template
            processor.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    finally:
        model.generation_config, tokenizer.chat_template = generation, template
    if precision == "bf16":
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | {"dtype": "bfloat16"}, indent=2))


def _defaults(variables: dict[str, Any]) -> str:
    return "".join(
        f"{{% set {name} = {name} | default({json.dumps(value, ensure_ascii=False)}) %}}"
        for name, value in variables.items()
    )
