"""A check for tokens that the tokenizer has and the model lacks."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from skerry.chat.rendering import Renderer
from skerry.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class CheckedRenderer(Renderer):
    """A renderer that refuses text with a token past the model's embedding.

    The tokenizer itself is not refused, since some published ones have such tokens and never use them. `on_refusal`
    gets the error too, so that it can stop the run even if an agent catches it.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_file: str | None = None,
        variables: dict[str, Any] | None = None,
        processor: ProcessorMixin | None = None,
        image_id: int = -1,
        *,
        model: str,
        embedding_rows: int,
    ) -> None:
        super().__init__(tokenizer, template_file, variables, processor, image_id)
        self._model = model
        self._embedding_rows = embedding_rows
        self.on_refusal: Callable[[UsageError], None] = lambda _: None

    def encode(
        self,
        text: str,
        after: int | None,
        contents: Mapping[str, bytes],
        known: MutableMapping[str, list[int]],
        limit: int | None = None,
    ) -> list[int]:
        ids = super().encode(text, after, contents, known, limit)
        highest = max(ids, default=0)
        if highest < self._embedding_rows:
            return ids

        error = UsageError(
            f'model = "{self._model}": the text has the token {self.tokenizer.convert_ids_to_tokens(highest)!r} '
            f"(id {highest}), but the model's embedding has only {self._embedding_rows} rows. "
            "If you added the token, call model.resize_token_embeddings(len(tokenizer)) and save the model."
        )
        self.on_refusal(error)
        raise error
