"""Images as tokens.

In a context, each token of an image is a negative id made from the image's digest and the token's place in it. So
caches and prefix trees share an image exactly when its content is the same, and need to know nothing of images.
"""

import hashlib
import io
import itertools
from collections.abc import Sequence
from typing import Any

PLACE_BITS = 18
DIGEST_LETTERS = 11  # 44 bits, which with the place fit an int64


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LETTERS]


def token(digest: str, place: int) -> int:
    return ~(int(digest, 16) << PLACE_BITS | place)


def locate(image_token: int) -> tuple[str, int]:
    """The digest and the place."""
    number, place = divmod(~image_token, 1 << PLACE_BITS)
    return f"{number:0{DIGEST_LETTERS}x}", place


def placeholder(processor: Any) -> str:
    """What a chat template writes for an image, and the processor expands."""
    return str(getattr(processor, "boi_token", None) or processor.image_token)


def process(processor: Any, contents: Sequence[bytes], **options: Any) -> dict[str, Any]:
    """The processor's output for these images with no text around them."""
    from PIL import Image, ImageOps  # here, so that workers start quickly

    opened = [ImageOps.exif_transpose(Image.open(io.BytesIO(content))) for content in contents]
    text = placeholder(processor) * len(opened)
    return dict(processor(text=[text], images=[opened], add_special_tokens=False, **options))


def expand(processor: Any, image_id: int, digest: str, content: bytes) -> list[int]:
    """An image's tokens, with the markers that the processor puts among them."""
    places = itertools.count()
    ids = process(processor, [content])["input_ids"][0]
    return [token(digest, next(places)) if known == image_id else int(known) for known in ids]
