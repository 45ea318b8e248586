"""The image side of a vision-language model. In a sequence, an image's tokens are negative ids: see chat/images.py."""

import functools
import io
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin

from skerry.chat import images
from skerry.kernels.common import Ints

CACHED_FEATURE_ELEMENTS = 2**26
CACHED_GRIDS = 4096
DEEPSTACK = "skerry_deepstack"  # the argument that carries Qwen3-VL's further levels of features to its decoder


class Grid(NamedTuple):
    """The position ids of an image's tokens, counted from where the image begins."""

    positions: Ints  # [3, image_tokens]
    span: int  # how far it moves the text that follows


class Vision:
    """Makes a model's inputs of sequences with images. `contents` are image files by digest.

    An image's features are computed once, and again whenever the vision tower has changed.
    """

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self._model = model
        self._processor = processor
        self._image_id = model.config.image_token_id
        self._cache: OrderedDict[str, Tensor] = OrderedDict()  # by digest, least recently used first
        self._grids: dict[str, Grid] = {}

        of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        self.tower = set(model.parameters()) - of_text
        self.is_trained = any(parameter.requires_grad for parameter in self.tower)
        model.get_decoder().register_forward_pre_hook(_pass_deepstack_on, with_kwargs=True)

    def notice_change(self, parameter: Tensor) -> None:
        """Forget the features if this parameter, which has new values, is the tower's."""
        if parameter in self.tower:
            self._cache.clear()

    def embedded_inputs(self, ids: Ints, contents: Mapping[str, bytes]) -> dict[str, Any]:
        """The model's input for any selection of tokens, with each image token's features in its place."""
        device = self._model.device
        text_ids = torch.as_tensor(ids.clip(0), device=device)
        embeddings = self._model.get_input_embeddings()(text_ids)  # [tokens, hidden]

        features_of = functools.cache(lambda digest: self._features(digest, contents))
        located = map(images.locate, ids[ids < 0].tolist())
        runs = itertools.groupby(located, key=lambda found: found.digest)
        features = torch.cat([features_of(digest)[[place for _, place in run]] for digest, run in runs])

        is_image = torch.as_tensor(ids < 0, device=device)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_put((is_image,), features[:, 0])[None]}
        if features.shape[1] > 1:
            inputs[DEEPSTACK] = {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": features.unbind(1)[1:]}
        return inputs

    def positions(self, ids: Ints, contents: Mapping[str, bytes]) -> Ints:
        """The position ids [3, tokens] of a sequence, for a model that puts an image's tokens on a grid."""
        steps = (ids >= 0).astype(np.int64)  # how far each token moves the next
        offsets = np.zeros((3, len(ids)), np.int64)
        image_rows = np.flatnonzero(ids < 0)
        for start in image_rows[~ids[image_rows] % (1 << images.PLACE_BITS) == 0]:
            grid = self._grid(images.locate(int(ids[start])).digest, contents)
            own = offsets[:, start : start + grid.positions.shape[1]]  # a prefix may end within the image
            own[:] = grid.positions[:, : own.shape[1]]
            steps[start + own.shape[1] - 1] = grid.span
        return steps.cumsum() - steps + offsets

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
        """An image's embeddings [image_tokens, levels, hidden]. Qwen3-VL adds further levels to its first layers."""
        if self.is_trained:
            return self._encode(contents[digest])
        if digest not in self._cache:
            with torch.no_grad():
                self._cache[digest] = self._encode(contents[digest])
        self._cache.move_to_end(digest)

        while len(self._cache) > 1 and sum(map(torch.numel, self._cache.values())) > CACHED_FEATURE_ELEMENTS:
            self._cache.popitem(last=False)
        return self._cache[digest]

    def _encode(self, content: bytes) -> Tensor:
        pixels = {name: tensor for name, tensor in self._process([content]).items() if "token_type" not in name}
        output = self._model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(
            [torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels], 1
        ).float()

    def _grid(self, digest: str, contents: Mapping[str, bytes]) -> Grid:
        """From the model's own rule, for the image and one token of text after it."""
        if digest not in self._grids:
            if len(self._grids) == CACHED_GRIDS:
                del self._grids[next(iter(self._grids))]
            processed = images.process(self._processor, [contents[digest]], return_tensors="pt")
            count = int((processed["input_ids"] == self._image_id).sum())
            is_image = (torch.arange(count + 1) < count).long()[None]
            positions, _ = self._model.base_model.get_rope_index(
                is_image * self._image_id, mm_token_type_ids=is_image, image_grid_thw=processed["image_grid_thw"]
            )
            self._grids[digest] = Grid(positions[:, 0, :-1].numpy(), span=int(positions[0, 0, -1]))
        return self._grids[digest]

    def _process(self, files: list[bytes]) -> dict[str, Tensor]:
        """The processor's tensors for these images, but for those of the text."""
        processed = images.process(self._processor, files, return_tensors="pt")
        return {
            name: value.to(self._model.device)
            for name, value in processed.items()
            if name not in ("input_ids", "attention_mask") and torch.is_tensor(value)
        }


def _pass_deepstack_on(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model gives its decoder these arguments only for images that it has encoded itself."""
    deepstack = kwargs.pop(DEEPSTACK, {})
    return args, kwargs | deepstack
