"""The errors that reach users, each with its exit code, and helpers for writing their messages."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

# What the user can do when the system refuses something, by error number.
SYSTEM_ADVICE = {
    errno.ENOSPC: "Free some space, and run the same command again.",
    errno.EDQUOT: "Free some space, and run the same command again.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENFILE: "Close other programs, or raise the system's limit on open files.",
    errno.EROFS: "Use a disk that can be written.",
    errno.EACCES: "Check its owner and its permissions.",
    errno.EIO: "Check the disk.",
}
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|\bMemoryError")
# Control characters but tab and newline, the marks that change the direction of text, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class SkerryError(Exception):
    """The base of Skerry's errors. The command line prints only the message, with no traceback."""

    exit_code = 1


class UsageError(SkerryError):
    """A setting, file or name that the user gave is wrong."""

    exit_code = 2


class RunError(SkerryError):
    """The run cannot go on."""


class Interrupted(SkerryError):
    """The run was asked to stop: by a signal, or by the closing of the pipe that it prints to."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. The same command resumes the run.")
        self.exit_code = 128 + signal_number


class UserCodeFailed(SkerryError):
    """The user's code raised an exception. The message is its traceback."""


class Refusal(SkerryError):
    """The base of the errors with which a session refuses an agent's request to the model."""


class BadMessages(Refusal):
    """The messages are malformed, or the chat template cannot render them."""


class MediaUnresolved(Refusal):
    """An image is missing or cannot be decoded, or the prompt has no place for it."""


class LimitReached(Refusal):
    """The episode has used up its turns or its tokens."""


class ContextOverflow(Refusal):
    """The messages leave no room for a reply. An agent can catch this, shorten its history and go on."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens = tokens
        self.limit = limit

    def __str__(self) -> str:
        return (
            f"A prompt has {self.tokens} tokens, which leaves no room for a reply within the limit of {self.limit} "
            "(rollout.max_context_tokens, or the model's own)."
        )


class ImageCut(ContextOverflow):
    """The context's limit falls inside an image."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out.

    It goes by the message: the error may come from another process, and torch on a CPU has no class for it.
    """
    return isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)) is not None


@contextlib.contextmanager
def if_out_of_memory(where: str, advice: str) -> Iterator[None]:
    """Turn running out of memory into a `RunError` that says `where` it happened, and gives `advice`."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(f"{where} ran out of memory. {advice}") from error
        raise


def explain(error: BaseException) -> str:
    """An error's message for the user. An `OSError`, such as a full disk, becomes one line with the file's name."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or type(error).__name__


@contextlib.contextmanager
def system_errors() -> Iterator[None]:
    """Turn a full disk, too many open files and the like into a `RunError` with advice. A traceback would not help."""
    try:
        yield
    except OSError as error:
        if error.errno not in SYSTEM_ADVICE:
            raise
        raise RunError(f"{explain(error)} {SYSTEM_ADVICE[error.errno]}") from error


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name of which `name` is most likely a misspelling, if any is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error message, with the nearest known name. It is empty if none is close."""
    match = nearest(name, known)
    return f' Did you mean "{match}"?' if match else ""


def first_line(error: BaseException) -> str:
    """The first line of an error's message. Libraries often add pages of advice after it."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def printable(text: str) -> str:
    """Text from users or models with its control characters escaped, so that a terminal does not obey them."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)
