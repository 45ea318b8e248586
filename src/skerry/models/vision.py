"""The image side of a vision-language model. In a sequence, an image's tokens are negative ids: see chat/images.py."""

import io
import itertools
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from skerry.chat import images
from skerry.kernels.common import Ints

CACHED_FEATURE_ELEMENTS = 2**26


class Vision:
    """Makes a model's inputs of sequences with images.

    The vision tower is frozen, so an image's features are computed once. `contents` are image files by digest.
    """

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self._model = model
        self._processor = processor
        self._image_id = model.config.image_token_id
        self._cache: OrderedDict[str, Tensor] = OrderedDict()  # by digest, least recently used first

    def embedded_inputs(self, ids: Ints, contents: Mapping[str, bytes]) -> dict[str, Tensor]:
        """The model's input for any selection of tokens, with each image token's features in its place."""
        device = self._model.device
        text_ids = torch.as_tensor(ids.clip(0), device=device)
        embeddings = self._model.get_input_embeddings()(text_ids)  # [tokens, hidden]

        image_rows = np.flatnonzero(ids < 0)
        located = map(images.locate, ids[image_rows].tolist())
        features = []
        for digest, run in itertools.groupby(located, key=lambda found: found[0]):
            places = [place for _, place in run]
            features.append(self._features(digest, contents)[places])

        embeddings = embeddings.index_put((torch.as_tensor(image_rows, device=device),), torch.cat(features))
        return {"inputs_embeds": embeddings[None]}

    def processor_inputs(self, ids: Ints, contents: Mapping[str, bytes]) -> dict[str, Tensor]:
        """The input that the model's processor would make, for one whole sequence."""
        # An image token that the model sampled has no features, and its own forward would refuse it.
        model_ids = np.where(ids == self._image_id, 0, ids)
        model_ids = np.where(ids < 0, self._image_id, model_ids)
        input_ids = torch.as_tensor(model_ids, device=self._model.device)[None]  # [1, tokens]
        inputs = {"input_ids": input_ids}

        located = map(images.locate, ids[ids < 0].tolist())
        files = [contents[digest] for digest, place in located if place == 0]
        if files:
            for name, tensor in self._process(files).items():
                # The processor saw the images with no text around them, so its token types do not fit.
                inputs[name] = (input_ids == self._image_id).long() if "token_type" in name else tensor
        return inputs

    def example(self) -> tuple[Ints, dict[str, bytes]]:
        """The ids of a short sequence around a small image, and its `contents`."""
        file = io.BytesIO()
        Image.radial_gradient("L").crop((0, 0, 128, 32)).convert("RGB").save(file, "PNG")
        content = file.getvalue()

        digest = images.digest_of(content)
        image_ids = images.expand(self._processor, self._image_id, digest, content)
        return np.array([3, 9, *image_ids, 4, 7]), {digest: content}

    def _features(self, digest: str, contents: Mapping[str, bytes]) -> Tensor:
        """An image's embeddings [image_tokens, hidden]."""
        if digest not in self._cache:
            self._cache[digest] = self._encode(contents[digest])
        self._cache.move_to_end(digest)

        while len(self._cache) > 1 and sum(map(torch.numel, self._cache.values())) > CACHED_FEATURE_ELEMENTS:
            self._cache.popitem(last=False)
        return self._cache[digest]

    @torch.no_grad()
    def _encode(self, content: bytes) -> Tensor:
        pixels = {name: tensor for name, tensor in self._process([content]).items() if "token_type" not in name}
        parts = self._model.get_image_features(**pixels, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).float()

    def _process(self, files: list[bytes]) -> dict[str, Tensor]:
        """The processor's tensors for these images, but for those of the text."""
        processed = images.process(self._processor, files, return_tensors="pt")
        return {
            name: value.to(self._model.device)
            for name, value in processed.items()
            if name not in ("input_ids", "attention_mask") and torch.is_tensor(value)
        }
