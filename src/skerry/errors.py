"""The errors that reach users, each with its exit code."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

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


class SkerryError(Exception):
    """An error whose message is all that the user needs to see."""

    exit_code = 1


class UsageError(SkerryError):
    """A setting, file or name is wrong."""

    exit_code = 2


class RunError(SkerryError):
    """The run cannot go on."""


class Interrupted(SkerryError):
    """A signal, or a pipe that its reader has closed, asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. The same command resumes the run.")
        self.exit_code = 128 + signal_number


class UserCodeFailed(SkerryError):
    """The message is the traceback."""


class Refusal(SkerryError):
    """A session cannot take a request."""


class BadMessages(Refusal):
    pass


class MediaUnresolved(Refusal):
    pass


class LimitReached(Refusal):
    pass


class ContextOverflow(Refusal):
    """The messages leave no room for a reply. An agent can catch this, shorten its history and go on."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens, self.limit = tokens, limit

    def __str__(self) -> str:
        return (
            f"A prompt has {self.tokens} tokens, which leaves no room for a reply within the limit of {self.limit} "
            "(rollout.max_context_tokens, or the model's own)."
        )


class ImageCut(ContextOverflow):
    """The limit falls inside an image."""


def is_out_of_memory(error: BaseException) -> bool:
    """By its words, since it may have come from another process, and torch on a CPU has no type for it."""
    return isinstance(error, MemoryError) or bool(
        re.search(r"out of memory|can't allocate memory|\bMemoryError", str(error))
    )


@contextlib.contextmanager
def if_out_of_memory(where: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(f"{where} ran out of memory. {advice}") from error
        raise


def explain(error: BaseException) -> str:
    """An error's message. The system's own, such as a full disk, becomes one line with the file's name."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or type(error).__name__


@contextlib.contextmanager
def system_errors() -> Iterator[None]:
    """What the system refuses, such as more space or more open files, is no fault that a traceback would explain."""
    try:
        yield
    except OSError as error:
        if error.errno not in SYSTEM_ADVICE:
            raise
        raise RunError(f"{explain(error)} {SYSTEM_ADVICE[error.errno]}") from error


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most likely misspells."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    match = nearest(name, known)
    return f' Did you mean "{match}"?' if match else ""


def first_line(error: BaseException) -> str:
    """A library's message, without the pages of advice that follow it."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: str) -> str:
    """Text from users or models, with control characters spelt out so that a terminal cannot obey them."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda match: ascii(match[0])[1:-1],
        text,
    )
