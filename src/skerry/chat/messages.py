"""Chat messages as people and SDKs write them, brought to the one shape that chat templates read."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from skerry.chat import images
from skerry.errors import BadMessages, MediaUnresolved
from skerry.records import Message, Task

# One item of a message's content, such as {"type": "text", "text": "Hello"}.
Part = dict[str, Any]
# {"type": "function", "function": {"name": ..., "arguments": {...}}}, and usually an "id".
ToolCall = dict[str, Any]

IMAGE_TYPES = ("image", "image_url", "input_image")
IMAGE_SOURCE_KEYS = ("image", "image_url", "url", "path")  # where a part may hold its image

IMAGE_MARKER = "<image>"  # where verl's and LLaVA's prompts have an image

ROLES = {  # by the names that data sets and APIs give them
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "function", "function_response", "observation"),
}
ROLE_BY_NAME = {name: role for role, names in ROLES.items() for name in names}

THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")  # where a message may hold its thinking apart


def role_of(name: str) -> str:
    """The usual name of a role. One that only some templates know stays as it is."""
    return ROLE_BY_NAME.get(name.strip().casefold(), name)


def opening(task: Task, system: str | None) -> list[Message]:
    """The messages that open an episode: the task's prompt as a chat, with its images and the system prompt."""
    messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    if task.images:
        messages = _with_images(messages, task.images)
    return with_system(messages, system)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """The chat with a system prompt before it, unless it has one of its own."""
    has_own = bool(messages) and role_of(str(messages[0].get("role"))) == "system"
    if system is None or has_own:
        return messages
    return [{"role": "system", "content": system}, *messages]


def is_chat(value: object) -> TypeGuard[list[Message]]:
    """Whether `value` is a list of at least one message."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "role" in item for item in value)


def as_parts(content: object) -> list[Part]:
    """Text, an image or a list of either, as new parts."""
    if content is None:
        return []
    if isinstance(content, list | tuple):
        return [_as_part(item) for item in content]
    return [_as_part(content)]


def normalise(messages: object, contents: dict[str, bytes], read_files: bool = True) -> list[Message]:
    """Copies of the messages in one shape: content is text, or a list of parts if it has images.

    Each image is added to `contents` under its digest, and its part holds only that digest. Without `read_files`, an
    image that is given by its path is refused.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise BadMessages(f"Give a list of at least one message, not {messages!r:.80}.")
    return [_normalise_message(message, contents, read_files) for message in messages]


def image_digests(messages: list[Message]) -> list[str]:
    """The digest of each image in normalised messages, in order."""
    digests = []
    for message in messages:
        if isinstance(message["content"], list):
            digests += [part["digest"] for part in message["content"] if part["type"] == "image"]
    return digests


def _with_images(messages: list[Message], task_images: tuple[object, ...]) -> list[Message]:
    """Copies of the messages in which the images fill the places for them, or else open the first user message."""
    messages = [message | {"content": _parts_with_places(message)} for message in messages]
    empty_parts = [part for message in messages for part in message["content"] if _is_empty_image(part)]

    if not empty_parts:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = [{"type": "image", "image": image} for image in task_images] + first["content"]
        return messages

    if len(empty_parts) != len(task_images):
        raise MediaUnresolved(
            f"A prompt has {len(empty_parts)} places for images, but its task has {len(task_images)}."
        )
    for part, image in zip(empty_parts, task_images, strict=True):
        part["image"] = image
    return messages


def _parts_with_places(message: Message) -> list[Part]:
    """A message's parts. Unless it is the assistant's, each marker in its text becomes an empty image part."""
    content = message.get("content")
    if not isinstance(content, str) or message["role"] == "assistant":
        return as_parts(content)
    pieces = filter(None, re.split(f"({IMAGE_MARKER})", content))
    return [{"type": "image"} if piece == IMAGE_MARKER else _as_part(piece) for piece in pieces]


def _is_empty_image(part: Part) -> bool:
    return part.get("type") == "image" and not any(part.get(key) for key in ("image", "url", "path"))


def _is_thinking(part: Part) -> bool:
    return part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _as_part(item: object) -> Part:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, bytes | os.PathLike) or images.is_pillow_image(item):
        return {"type": "image", "image": item}
    return {"type": "text", "text": str(item)}


def _normalise_message(given: object, contents: dict[str, bytes], read_files: bool) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise BadMessages(f'A message is a dict with "role" and "content", not {given!r:.80}.')

    # SDKs write the fields that they do not use as None or [], which templates would take for given.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    message["role"] = role_of(message["role"])

    if not isinstance(message.get("content"), str):
        parts = as_parts(message.get("content"))
        if thoughts := [part["thinking"] for part in parts if _is_thinking(part)]:
            message[THINKING_KEYS[0]] = "\n\n".join(thoughts)
        parts = [_normalise_part(part, contents, read_files) for part in parts if not _is_thinking(part)]
        has_image = any(part["type"] == "image" for part in parts)
        message["content"] = parts if has_image else "\n".join(part["text"] for part in parts)

    if "tool_calls" in message:
        message["tool_calls"] = _normalise_calls(message["tool_calls"])
    return message


def _normalise_part(part: Part, contents: dict[str, bytes], read_files: bool) -> Part:
    if isinstance(part.get("text"), str) and "image" not in str(part.get("type")):
        return {"type": "text", "text": part["text"]}
    if part.get("type") not in IMAGE_TYPES:
        raise BadMessages(f"Content is text and images, not {part.get('type')!r:.80}.")
    if str(part.get("digest")) in contents:  # it is normalised already
        return {"type": "image", "digest": part["digest"]}

    source = next((part[key] for key in IMAGE_SOURCE_KEYS if part.get(key)), None)
    if isinstance(source, dict):
        source = source.get("url") or source.get("bytes")
    content = images.read(source, read_files)

    digest = images.digest_of(content)
    contents[digest] = content
    return {"type": "image", "digest": digest}


def _normalise_calls(calls: Iterable[ToolCall]) -> list[ToolCall]:
    """Tool calls with their arguments as a dict, as templates want them. OpenAI's clients hold them as JSON text."""
    normalised = []
    try:
        for call in calls:
            function = dict(call["function"])
            arguments = function.setdefault("arguments", {})
            if isinstance(arguments, str):
                function["arguments"] = json.loads(arguments or "{}")
            normalised.append({"type": "function", **call, "function": function})
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadMessages(f"A tool call needs a function with a name and JSON arguments ({error!r:.80}).") from None
    return normalised
