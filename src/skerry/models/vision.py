"""The image side of a vision-language model. It is frozen, so an image's features are computed once."""

import io
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from skerry.attention.prefix_tree import Ints
from skerry.chat import images

KEPT_FEATURES = 2**26  # numbers


class Vision:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self.processor, self._image_id = model, processor, model.config.image_token_id
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_(True)

    def embedded(self, ids: Ints, contents: Mapping[str, bytes]) -> dict[str, Tensor]:
        """The model's input for any selection of tokens, with each image token's features in its place."""
        device, rows = self._model.device, np.flatnonzero(ids < 0)
        embeddings = self._model.get_input_embeddings()(torch.as_tensor(ids.clip(0), device=device))
        runs = itertools.groupby(map(images.locate, ids[rows].tolist()), lambda found: found[0])
        features = torch.cat([self._of(digest, contents)[[place for _, place in run]] for digest, run in runs])
        return {"inputs_embeds": embeddings.index_put((torch.as_tensor(rows, device=device),), features)[None]}

    def own(self, ids: Ints, contents: Mapping[str, bytes]) -> dict[str, Tensor]:
        """The input that the model's processor would make, for one whole sequence."""
        # An image token that the model sampled has no features, and its own forward would refuse it.
        plain = np.where(ids < 0, self._image_id, np.where(ids == self._image_id, 0, ids))
        inputs = {"input_ids": torch.as_tensor(plain, device=self._model.device)[None]}
        if digests := [digest for digest, place in map(images.locate, ids[ids < 0].tolist()) if place == 0]:
            for name, tensor in self._process([contents[digest] for digest in digests]).items():
                inputs[name] = (inputs["input_ids"] == self._image_id).long() if "token_type" in name else tensor
        return inputs

    def specimen(self) -> tuple[Ints, dict[str, bytes]]:
        """A short sequence around a small image."""
        Image.radial_gradient("L").crop((0, 0, 128, 32)).convert("RGB").save(file := io.BytesIO(), "PNG")
        digest = images.digest_of(file.getvalue())
        ids = images.expand(self.processor, self._image_id, digest, file.getvalue())
        return np.array([3, 9, *ids, 4, 7]), {digest: file.getvalue()}

    @torch.no_grad()
    def _of(self, digest: str, contents: Mapping[str, bytes]) -> Tensor:
        if digest not in self._features:
            pixels = {
                name: value for name, value in self._process([contents[digest]]).items() if "token_type" not in name
            }
            parts = self._model.get_image_features(**pixels, return_dict=True).pooler_output
            self._features[digest] = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).float()
        self._features.move_to_end(digest)
        while len(self._features) > 1 and sum(map(torch.numel, self._features.values())) > KEPT_FEATURES:
            self._features.popitem(last=False)
        return self._features[digest]

    def _process(self, contents: list[bytes]) -> dict[str, Tensor]:
        processed = images.process(self.processor, contents, return_tensors="pt")
        others = processed.keys() - {"input_ids", "attention_mask"}
        return {name: processed[name].to(self._model.device) for name in others if torch.is_tensor(processed[name])}
