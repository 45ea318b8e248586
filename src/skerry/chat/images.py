"""Images: reading them, and their tokens.

In a context, each token of an image is a negative id made from the image's digest and the token's place in it. So
caches and prefix trees share an image exactly when its content is the same, and need to know nothing of images.
"""

import base64
import hashlib
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from skerry.errors import MediaUnresolved

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import ProcessorMixin

PLACE_BITS = 18
DIGEST_LETTERS = 11  # 44 bits, which with the place fit an int64
MAX_IMAGE_BYTES = 2**26


class ImagePlace(NamedTuple):
    """Which image a token belongs to, and which of its tokens it is."""

    digest: str
    place: int


def digest_of(content: bytes) -> str:
    """The name by which messages and episodes refer to an image."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LETTERS]


def token(digest: str, place: int) -> int:
    """The id of an image's token number `place`."""
    return ~(int(digest, 16) << PLACE_BITS | place)


def locate(image_token: int) -> ImagePlace:
    """The inverse of `token`."""
    number, place = divmod(~image_token, 1 << PLACE_BITS)
    return ImagePlace(f"{number:0{DIGEST_LETTERS}x}", place)


def is_pillow_image(value: object) -> TypeGuard[Image]:
    """Whether `value` is a Pillow image. It goes by an attribute, so that workers need not import Pillow."""
    return hasattr(value, "getpixel")


def read(source: object, read_files: bool) -> bytes:
    """The content of an image that is given as bytes, a Pillow image, a `data:` URL or, with `read_files`, a path.

    A URL is never fetched: text from a model or a remote agent must not reach this machine's network or files.
    """
    try:
        if isinstance(source, bytes):
            return source
        if is_pillow_image(source):
            return _as_png(source)
        if isinstance(source, str) and source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if not read_files:
            raise ValueError("give a data: URL")
        if not isinstance(source, str | os.PathLike) or "://" in str(source):
            raise ValueError("give a data: URL, a path, bytes or a PIL image")
        return _read_file(Path(source))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise MediaUnresolved(f"The image {source!r:.200} cannot be read: {cause}.") from None


def placeholder(processor: ProcessorMixin) -> str:
    """What a chat template writes for an image, and the processor expands."""
    return str(getattr(processor, "boi_token", None) or processor.image_token)


def process(processor: ProcessorMixin, contents: Sequence[bytes], **options: object) -> dict[str, Any]:
    """The processor's output for these images with no text around them."""
    from PIL import Image, ImageOps  # here, so that workers start quickly

    opened = [ImageOps.exif_transpose(Image.open(io.BytesIO(content))) for content in contents]
    text = placeholder(processor) * len(opened)
    return dict(processor(text=[text], images=[opened], add_special_tokens=False, **options))


def expand(processor: ProcessorMixin, image_id: int, digest: str, content: bytes) -> list[int]:
    """An image's tokens, with the markers that the processor puts among them.

    `image_id` is the one id that the processor itself gives to every token of an image.
    """
    places = itertools.count()
    ids = process(processor, [content])["input_ids"][0]
    return [token(digest, next(places)) if given == image_id else int(given) for given in ids]


def _as_png(image: Image) -> bytes:
    if image.mode == "CMYK":  # PNG has no such mode
        image = image.convert("RGB")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _read_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_IMAGE_BYTES or not path.is_file():
        raise ValueError(f"it must be a file of at most {MAX_IMAGE_BYTES:,} bytes")
    return path.read_bytes()
