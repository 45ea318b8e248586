"""What a tool or an environment returned, as content for the model.

This runs in the process of the user's code, so that a huge result is cut before it is sent anywhere.
"""

import functools
import json
import os
import re
from typing import Any

from skerry.chat.messages import IMAGE_TYPES, is_chat
from skerry.chat.sizes import Capacity, excerpt

TOOL_CHARACTERS_PER_TOKEN = 32  # generous: the exact cut comes later, where the tokenizer is
NARROW_FLOATS = ("float32", "float16")
SURROGATE = re.compile("[\ud800-\udfff]")  # a tokenizer refuses these

Observation = str | list[Any]  # text, a list of images and text, or whole messages


def from_environment(observation: Any, capacity: Capacity) -> Observation | None:
    """An environment's observation. What cannot fit the context is cut, but only so far that it still does not."""
    if observation is None:
        return None
    if is_chat(observation):
        return capacity.cut(observation)
    items = observation if isinstance(observation, list | tuple) else [observation]
    as_text = functools.partial(_as_text, characters=capacity.characters, numbers=2 * capacity.items)
    if any(map(_is_part, items)):
        return capacity.cut([item if _is_part(item) else as_text(item) for item in items])
    is_lines = items and all(isinstance(item, str) for item in items)
    return as_text("\n".join(items) if is_lines else observation)


def from_tool(result: Any, most_tokens: int) -> Observation:
    """A tool's result, as text or as a list of images and text."""
    characters = TOOL_CHARACTERS_PER_TOKEN * most_tokens
    as_text = functools.partial(_as_text, characters=characters, numbers=2 * most_tokens)
    items = result if isinstance(result, list) else [result]
    if not any(hasattr(item, "getpixel") or (isinstance(item, dict) and item.get("type") == "image") for item in items):
        return as_text(result)
    texts_opened = (item["text"] if _is_text_part(item) else item for item in items)
    return [item if _is_part(item) else as_text(item) for item in texts_opened]


def _is_part(item: Any) -> bool:
    """Whether `item` is an image, or a part of a message's content."""
    if isinstance(item, dict):
        return _is_text_part(item) or item.get("type") in IMAGE_TYPES
    return isinstance(item, bytes | os.PathLike) or hasattr(item, "getpixel")


def _is_text_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "text" and isinstance(item.get("text"), str)


def _as_text(value: Any, characters: int, numbers: int) -> str:
    """Lists, dicts and arrays as JSON, and all else as Python prints it. Of an array, at most `numbers` are shown."""
    if isinstance(value, dict | list | tuple) or (_is_array(value) and value.ndim):
        try:
            text = json.dumps(value, ensure_ascii=False, default=functools.partial(_plain, numbers=numbers))
        except TypeError:  # keys that JSON does not have
            text = str(value)
    else:
        text = str(_plain(value, numbers))
    text = excerpt(text, characters, numbers)
    return text if text.isascii() else SURROGATE.sub("?", text)


def _is_array(value: Any) -> bool:
    """Whether it is an array of NumPy or torch, or one of their scalars."""
    return hasattr(value, "reshape") and hasattr(value, "tolist")


def _plain(value: Any, numbers: int) -> Any:
    """An array as Python's lists and numbers, since printing a long one leaves out its middle. All else as text."""
    if not _is_array(value):
        return str(value)
    flat = value.reshape(-1)
    plain = [*flat[:numbers].tolist(), "..."] if len(flat) > numbers else value.tolist()
    return _rounded(plain) if str(value.dtype).endswith(NARROW_FLOATS) else plain


def _rounded(value: Any) -> Any:
    """The numbers without the digits that widening adds: 0.1, not 0.10000000149011612."""
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.7g}") if isinstance(value, float) else value
