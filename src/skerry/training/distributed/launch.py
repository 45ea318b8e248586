"""How the ranks are started: by the run itself, or by torchrun. Nothing here waits for torch's import."""

import contextlib
import os
import signal

from skerry.config import TrainerConfig
from skerry.errors import RunError
from skerry.workers import streams

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def torchrun_ranks() -> int:
    """How many ranks torchrun has started. 0 without it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def ranks_here(config: TrainerConfig) -> int:
    """How many ranks are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun_ranks() else config.processes


def rank_count(config: TrainerConfig) -> int:
    """How many ranks there are on all machines."""
    return torchrun_ranks() or config.processes


def is_sharded(config: TrainerConfig) -> bool:
    """Whether the trainer runs under FSDP, in processes of its own. Offloading needs that even with one rank."""
    return config.offload or rank_count(config) > 1


def is_follower() -> bool:
    """Whether torchrun has started this process as a rank other than the first, which alone runs the loop."""
    return bool(torchrun_ranks()) and os.environ["RANK"] != "0"


def follow(config: TrainerConfig) -> None:
    """Be one of torchrun's later ranks until the first has finished."""
    from skerry.training.distributed.rank import Rank

    # The first rank decides when to stop, and needs this one to save.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        with contextlib.redirect_stdout(streams.forgiving(1)), contextlib.redirect_stderr(streams.forgiving(2)):
            Rank(config.timeout).follow()
    except RuntimeError as error:
        raise RunError(f"Rank {os.environ['RANK']} failed: {error}") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def dismiss(config: TrainerConfig) -> None:
    """Tell torchrun's other ranks that there is nothing to do."""
    if torchrun_ranks() > 1:
        from skerry.training.distributed.rank import Rank

        Rank(config.timeout).dismiss()
