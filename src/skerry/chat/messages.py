"""Chat messages as people and SDKs write them, brought to the one shape that chat templates read."""

import base64
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skerry.chat.images import digest_of
from skerry.errors import BadMessages, MediaUnresolved
from skerry.records import Message, Task

MAX_IMAGE_BYTES = 2**26
IMAGE_TYPES = ("image", "image_url", "input_image")
THINK_START = "<think>"
THINK_END = "</think>"
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")  # where a message may hold its thinking apart


def opening(task: Task, system: str | None) -> list[Message]:
    """The task as a chat. Its images fill the prompt's empty image parts, or else open the first user message."""
    messages: list[Message] = (
        [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    )
    if task.images:
        messages = [message | {"content": as_parts(message.get("content"))} for message in messages]
        empty = [part for message in messages for part in message["content"] if is_empty_image(part)]
        if empty and len(empty) != len(task.images):
            raise MediaUnresolved(f"A prompt has {len(empty)} places for images, but its task has {len(task.images)}.")
        for part, image in zip(empty, task.images, strict=False):
            part["image"] = image
        if not empty:
            first = next((message for message in messages if message["role"] == "user"), messages[-1])
            first["content"][:0] = [{"type": "image", "image": image} for image in task.images]
    return with_system(messages, system)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system is None or (messages and messages[0].get("role") == "system"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def as_parts(content: Any) -> list[dict[str, Any]]:
    """Text, an image or a list of either, as new parts."""
    items = content if isinstance(content, list | tuple) else [] if content is None else [content]
    return [_as_part(item) for item in items]


def is_empty_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "image" and not any(part.get(key) for key in ("image", "url", "path"))


def normalise(messages: Any, images: dict[str, bytes], read_files: bool = True) -> list[Message]:
    """Content becomes text, or parts if it has images. Those go into `images`, and their parts hold the digest."""
    if not (isinstance(messages, list | tuple) and messages):
        raise BadMessages(f"Give a list of at least one message, not {messages!r:.80}.")
    return [_message(message, images, read_files) for message in messages]


def digests_in(messages: list[Message]) -> list[str]:
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return [part["digest"] for part in parts if part["type"] == "image"]


def _as_part(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, bytes | os.PathLike) or hasattr(item, "getpixel"):
        return {"type": "image", "image": item}
    return {"type": "text", "text": str(item)}


def _message(given: Any, images: dict[str, bytes], read_files: bool) -> Message:
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        raise BadMessages(f'A message is a dict with "role" and "content", not {given!r:.80}.')
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if message["role"] == "developer":
        message["role"] = "system"
    if not isinstance(message.get("content"), str):
        parts = [_part(part, images, read_files) for part in as_parts(message.get("content"))]
        has_image = any(part["type"] == "image" for part in parts)
        message["content"] = parts if has_image else "\n".join(part["text"] for part in parts)
    if "tool_calls" in message:
        message["tool_calls"] = _calls(message["tool_calls"])
    return message


def _calls(calls: Any) -> list[dict[str, Any]]:
    """Templates want arguments as a dict, and OpenAI's clients hold them as JSON text."""
    try:
        functions = [dict(call["function"]) for call in calls]
        for function in functions:
            if isinstance(function.setdefault("arguments", {}), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
        return [{"type": "function", **call, "function": made} for call, made in zip(calls, functions, strict=True)]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadMessages(f"A tool call needs a function with a name and JSON arguments ({error!r:.80}).") from None


def _part(part: dict[str, Any], images: dict[str, bytes], read_files: bool) -> dict[str, Any]:
    if isinstance(part.get("text"), str) and "image" not in str(part.get("type")):
        return {"type": "text", "text": part["text"]}
    if part.get("type") not in IMAGE_TYPES:
        raise BadMessages(f"Content is text and images, not {part.get('type')!r:.80}.")
    if str(part.get("digest")) in images:
        return {"type": "image", "digest": part["digest"]}
    source = next(filter(None, (part.get(key) for key in ("image", "image_url", "url", "path"))), None)
    content = _read_image(source.get("url") or source.get("bytes") if isinstance(source, dict) else source, read_files)
    images[digest := digest_of(content)] = content
    return {"type": "image", "digest": digest}


def _read_image(source: Any, read_files: bool) -> bytes:
    """A URL is never fetched: text from a model or a remote agent must not reach this machine's network or files."""
    try:
        if isinstance(source, bytes):
            return source
        if hasattr(source, "getpixel"):
            (source.convert("RGB") if source.mode == "CMYK" else source).save(file := io.BytesIO(), "PNG")
            return file.getvalue()
        if isinstance(source, str) and source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if not read_files or not isinstance(source, str | os.PathLike) or "://" in str(source):
            raise ValueError("give a data: URL" + (", a path, bytes or a PIL image" if read_files else ""))
        if Path(source).stat().st_size > MAX_IMAGE_BYTES or not Path(source).is_file():
            raise ValueError(f"it must be a file of at most {MAX_IMAGE_BYTES:,} bytes")
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise MediaUnresolved(
            f"The image {source!r:.200} cannot be read: {getattr(error, 'strerror', error)}."
        ) from None
