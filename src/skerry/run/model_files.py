"""What is known of a run's models without their weights: configs, tokenizers and processors."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

from transformers import PretrainedConfig, ProcessorMixin

from skerry.chat.format import ChatFormat
from skerry.chat.vocabulary import CheckedRenderer
from skerry.config import Config
from skerry.errors import BadMessages, UsageError
from skerry.kernels.quantized import require_bitsandbytes
from skerry.models import loading, lora, quantized_files
from skerry.models.loading import ModelSpec
from skerry.records import derive_seed
from skerry.training.chat_files import ChatFiles, read_original_files


def policy_spec(config: Config, model: PretrainedConfig, has_images: bool, device: str, precision: str) -> ModelSpec:
    """The spec of the model that a run trains. `model` is its config."""
    quantized_files.loading_arguments(model, f'model = "{config.model}"')  # to refuse it before any weights are fetched
    method = quantized_files.method_of(model)
    if method and config.engine.backend != "embedded":
        raise UsageError(
            f'engine.backend = "{config.engine.backend}" would serve the model in {method}, and could not take its '
            'trained weights. Give a model that is not quantized, or take "embedded".'
        )
    sees_images = loading.choose_vision(config.vision, has_images, config.model, model)
    if config.trainer.train_vision and not sees_images:
        raise UsageError(
            "trainer.train_vision = true, but the tasks have no images. If an agent shows some, set vision."
        )
    return ModelSpec(
        name=config.model,
        device=device,
        precision=precision,
        max_context_tokens=loading.context_limit(model, config.rollout.max_context_tokens),
        vision=config.processor_kwargs if sees_images else None,
        lora=lora.with_its_base(config.lora) if config.lora.is_on else None,
        seed=derive_seed(config.seed, "lora"),
        kernels=config.kernels,
        trains_vision=config.trainer.train_vision,
    )


def _check_libraries(config: Config, spec: ModelSpec) -> None:
    if spec.is_4bit:
        require_bitsandbytes('lora.base = "4bit"')
    if config.optimizer.state == "8bit":
        require_bitsandbytes('optimizer.state = "8bit"')


class ModelFiles:
    """The policy's `spec`, its `renderer` and `format`, its `stop_ids`, and a digest of its `vocabulary`."""

    def __init__(self, config: Config, has_images: bool) -> None:
        self._config = loading.load_config(config.model)
        device = loading.choose_device(config.device)
        precision = loading.choose_precision(config.precision, device)
        self.spec = policy_spec(config, self._config, has_images, device, precision)
        sees_images = self.spec.vision is not None
        _check_libraries(config, self.spec)

        tokenizer = loading.load_tokenizer(config.model)
        self._processor = loading.load_processor(self.spec)
        if self._processor and self._processor.chat_template:
            tokenizer.chat_template = self._processor.chat_template
        own_template = tokenizer.chat_template
        if config.lora.adapter:
            tokenizer.chat_template = loading.load_adapter_template(config.lora.adapter) or own_template
        self.renderer = CheckedRenderer(
            tokenizer,
            config.chat_template,
            config.chat_template_kwargs,
            self._processor,
            self._config.image_token_id if sees_images else -1,
            model=config.model,
            embedding_rows=self._config.get_text_config().vocab_size,
        )
        self.format = ChatFormat(self.renderer)
        try:
            self.renderer.check_variables(config.chat_template_kwargs)
        except BadMessages as error:
            raise UsageError(str(error)) from None

        closers = {tokenizer.convert_tokens_to_ids(token) for token in self.format.traits.closers.tokens}
        stated = loading.load_stop_ids(config.model, self._config, tokenizer)
        self.stop_ids = stated | closers | set(config.rollout.stop_ids)
        self._settings = config
        self._has_new_template = tokenizer.chat_template != own_template
        self.vocabulary = hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    @functools.cached_property
    def chat_files(self) -> ChatFiles:
        """The files to save beside the weights."""
        config = self._settings
        tokenizer = self.renderer.tokenizer
        # An id ends a reply in every server, and a string only in transformers.
        added = tokenizer.get_added_vocab()
        return ChatFiles(
            original=config.model,
            files=read_original_files(config.model, tokenizer),
            template=tokenizer.get_chat_template() if self._needs_new_template() else None,
            template_kwargs=config.chat_template_kwargs,
            stop_ids=self.stop_ids | {added[stop] for stop in config.rollout.stop if stop in added},
            stop_strings=tuple(stop for stop in config.rollout.stop if stop not in added),
        )

    def _needs_new_template(self) -> bool:
        return self._has_new_template or bool(self._settings.chat_template_kwargs)

    def companion(self, name: str, setting: str) -> ModelSpec:
        """The spec of a teacher or a critic, which `setting` names. Raises unless it can read the policy's tokens."""
        spec = dataclasses.replace(self.spec, name=name, lora=None, setting=setting)
        config = loading.load_config(name, setting).get_text_config()
        named = f'{setting} = "{name}"'

        ours = self.renderer.tokenizer.get_vocab()
        theirs = loading.load_tokenizer(name, setting).get_vocab()
        if ours != theirs:
            token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1])
            raise UsageError(
                f"{named}: its vocabulary differs from the model's, so it cannot read the model's tokens. "
                f"{token!r} is {theirs.get(token, 'unknown')} to it, and {ours.get(token, 'unknown')} to the model."
            )
        sampled_ids = self._config.get_text_config().vocab_size
        if config.vocab_size < sampled_ids:
            raise UsageError(
                f"{named}: its vocabulary has {config.vocab_size} ids, and the model can sample {sampled_ids}."
            )
        positions = getattr(config, "max_position_embeddings", None)
        if positions and (spec.max_context_tokens is None or positions < spec.max_context_tokens):
            raise UsageError(f"{named} has {positions} positions. Set rollout.max_context_tokens to at most that.")
        if self._processor and _image_settings(loading.load_processor(spec)) != _image_settings(self._processor):
            raise UsageError(f"{named}: its processor makes other tokens of an image than the model's does.")
        return spec

    def check_vocabulary(self, vocabulary: str, run: object, advice: str) -> None:
        """Refuse another run's tokens if they are of another vocabulary. Its digest is empty if damage took it."""
        if vocabulary and vocabulary != self.vocabulary:
            raise UsageError(f"{run} holds the tokens of a model with another vocabulary. {advice}")


def _image_settings(processor: ProcessorMixin | None) -> dict[str, Any] | None:
    return processor.to_dict() if processor and hasattr(processor, "image_processor") else None
