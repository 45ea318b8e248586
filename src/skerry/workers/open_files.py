"""The limit on open files. Each worker takes two of them, and each open session of the gateway one."""

import contextlib
import errno
import os
import resource
import sys

# macOS refuses more, whatever its hard limit. Elsewhere a higher one slows programs that close every file.
HIGHEST_LIMIT = 10240 if sys.platform == "darwin" else 2**20


def raise_limit() -> int:
    """Raise the soft limit, often only 1,024, as far as the hard one allows. Returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = HIGHEST_LIMIT if hard == resource.RLIM_INFINITY else min(hard, HIGHEST_LIMIT)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return limit()


def limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return HIGHEST_LIMIT if soft == resource.RLIM_INFINITY else soft


def has_spare() -> bool:
    """Whether one more worker would still leave half of the limit to checkpoints, logs and sockets."""
    try:
        return len(os.listdir("/dev/fd")) < limit() // 2
    except OSError:  # counting takes one too
        return False


def ran_out(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def advice() -> str:
    return f"too many files are open, and the limit is {limit()}. Raise it with `ulimit -n`."
