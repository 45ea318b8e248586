"""Tokens that the tokenizer has and the model lacks."""

from collections.abc import Callable
from typing import Any

from skerry.chat.rendering import Renderer
from skerry.errors import UsageError


class CheckedRenderer(Renderer):
    """A renderer that refuses text with a token past the model's embedding.

    The tokenizer itself is not refused, since some published ones have such tokens and never use them.
    """

    def __init__(self, *args: Any, model: str, embedding_rows: int) -> None:
        super().__init__(*args)
        self._model = model
        self._embedding_rows = embedding_rows
        self.on_refusal: Callable[[UsageError], None] = lambda _: None

    def encode(self, *args: Any, **kwargs: Any) -> list[int]:
        ids = super().encode(*args, **kwargs)
        if (highest := max(ids, default=0)) >= self._embedding_rows:
            error = UsageError(
                f'model = "{self._model}": the text has the token {self.tokenizer.convert_ids_to_tokens(highest)!r} '
                f"(id {highest}), but the model's embedding has only {self._embedding_rows} rows. "
                "If you added the token, call model.resize_token_embeddings(len(tokenizer)) and save the model."
            )
            self.on_refusal(error)
            raise error
        return ids
