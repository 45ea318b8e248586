"""Messages to tokens and back, by the model's own chat template."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from skerry.errors import UsageError
from skerry.records import Message


class Renderer:
    def __init__(
        self, tokenizer: Any, template_file: str | None = None, variables: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer, self._variables, self._known_ids = tokenizer, variables or {}, len(tokenizer)
        # Siblings ask for the same prompt one after another.
        self._encode = functools.lru_cache(maxsize=16)(tokenizer.encode)
        if template_file is not None:
            try:
                tokenizer.chat_template = Path(template_file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UsageError(f"chat_template: cannot read it: {error}.") from None

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode(self, messages: list[Message]) -> list[int]:
        """The context for the model's next turn. A model with no template continues the bare text."""
        if not self.has_template:
            text = "".join(message["content"] for message in messages)
            has_bos = self.tokenizer.bos_token is not None and text.startswith(self.tokenizer.bos_token)
            return self._encode(text, add_special_tokens=not has_bos, verbose=False)
        # A last message of the assistant's is the start of its reply.
        ending = {"continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt": True}
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **ending, **self._variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateFailed(f"The chat template failed: {error}") from error
        # The template writes BOS itself if the model wants one.
        return self._encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        """An embedding may have spare rows, whose ids have no text."""
        known = [token for token in ids if token < self._known_ids]
        return self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TemplateFailed(Exception):
    pass
