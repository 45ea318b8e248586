"""What is known of a run's models without their weights."""

import dataclasses
import hashlib
import json
from typing import Any

from skerry.chat.vocabulary import CheckedRenderer
from skerry.config import Config
from skerry.errors import UsageError
from skerry.models import loading
from skerry.records import derive_seed


class ModelFiles:
    def __init__(self, config: Config, has_images: bool) -> None:
        device = loading.choose_device(config.device)
        self._config = loading.load_config(config.model)
        limit = loading.context_limit(self._config, config.rollout.max_context_tokens)
        sees = loading.choose_vision(config.vision, has_images, config.model, self._config)
        self.spec = loading.ModelSpec(
            *(config.model, device, loading.choose_precision(config.precision, device), limit),
            vision=config.processor_kwargs if sees else None,
            lora=config.lora if config.lora.is_on else None,
            seed=derive_seed(config.seed, "lora"),
            kernels=config.kernels,
        )
        tokenizer, self._processor = loading.load_tokenizer(config.model), loading.load_processor(self.spec)
        if self._processor and self._processor.chat_template:
            tokenizer.chat_template = self._processor.chat_template
        image_id = self._config.image_token_id if sees else -1
        self.renderer = CheckedRenderer(
            tokenizer,
            config.chat_template,
            config.chat_template_kwargs,
            self._processor,
            image_id,
            model=config.model,
            embedding_rows=self._config.get_text_config().vocab_size,
        )
        self.stop_ids = loading.load_stop_ids(config.model, self._config, tokenizer) | set(config.rollout.stop_ids)
        self.vocabulary = hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    def companion(self, name: str, setting: str) -> loading.ModelSpec:
        """Another model that is to read the policy's tokens."""
        spec = dataclasses.replace(self.spec, name=name, lora=None, setting=setting)
        config, problem = loading.load_config(name, setting).get_text_config(), f'{setting} = "{name}"'
        ours, theirs = self.renderer.tokenizer.get_vocab(), loading.load_tokenizer(name, setting).get_vocab()
        if ours != theirs:
            token = min(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1])[0]
            raise UsageError(
                f"{problem}: its vocabulary differs from the model's, so it cannot read the model's tokens. "
                f"{token!r} is {theirs.get(token, 'unknown')} to it, and {ours.get(token, 'unknown')} to the model."
            )
        if config.vocab_size < (ids := self._config.get_text_config().vocab_size):
            raise UsageError(f"{problem}: its vocabulary has {config.vocab_size} ids, and the model can sample {ids}.")
        positions = getattr(config, "max_position_embeddings", None)
        if positions and positions < (spec.max_context_tokens or positions + 1):
            raise UsageError(f"{problem} has {positions} positions. Set rollout.max_context_tokens to at most that.")
        if self._processor and _image_settings(loading.load_processor(spec)) != _image_settings(self._processor):
            raise UsageError(f"{problem}: its processor makes other tokens of an image than the model's does.")
        return spec

    def check_vocabulary(self, vocabulary: str, run: object, advice: str) -> None:
        if vocabulary and vocabulary != self.vocabulary:  # it is empty if damage took that run's start
            raise UsageError(f"{run} holds the tokens of a model with another vocabulary. {advice}")


def _image_settings(processor: Any) -> Any:
    return processor.to_dict() if hasattr(processor, "image_processor") else None
