"""One rank's process. The first rank gets each call from the run, and hands every other rank its own part."""

import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from skerry.errors import SkerryError
from skerry.training.distributed.launch import STOP_SIGNALS
from skerry.training.transport import Call, TrainerFactory
from skerry.workers import streams

if TYPE_CHECKING:
    from skerry.training.trainer import Trainer

AskToStop = Callable[[], Future[bool]]  # asks the run whether it is to stop


class Stopped(SkerryError):
    """All ranks left a call together, with their weights unchanged, because the run is to stop."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks that the run starts by itself meet. Under torchrun, the environment says this."""

    url: str
    index: int
    count: int
    threads: int  # this rank's share of the machine's


class Rank:
    """A member of the process group, with its `Trainer`. A message is a pickled `Call` of one of its methods."""

    def __init__(self, timeout: float, rendezvous: Rendezvous | None = None) -> None:
        import torch

        from skerry.training.distributed.ranks import Peers

        if rendezvous:
            # All ranks are on this machine, so nothing need listen beyond it.
            loopback = socket.if_indextoname(1)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
            torch.set_num_threads(rendezvous.threads)
        self._ranks = Peers(timeout, rendezvous)
        self._ask_to_stop: AskToStop | None = None  # only the first rank can ask
        self._trainer: Trainer

    def lead(self, messages: list[bytes], ask_to_stop: AskToStop) -> list[Any]:
        """As the first rank: give each rank its message, and return each rank's result."""
        self._ask_to_stop = ask_to_stop
        self._ranks.scatter(messages)
        return self._answer(messages[0])

    def follow(self) -> None:
        """As a later rank: answer the first rank's messages until it dismisses the others."""
        while message := self._ranks.scatter(None):
            with contextlib.suppress(Stopped):
                self._answer(message)
        self._ranks.close()

    def dismiss(self) -> None:
        """As the first rank: end the others' `follow`."""
        self._ranks.scatter([b""] * self._ranks.count)
        self._ranks.close()

    def build(self, factory: TrainerFactory, first_device: str) -> None:
        """Take this rank's device, and build its trainer."""
        self._ranks.take_devices(first_device)
        self._trainer = factory(self._ranks, self._check_stop)

    def call_trainer[Result](self, call: Call[Trainer, Result]) -> Result:
        return call(self._trainer)

    def ping(self) -> None:
        """Do nothing. An answer shows that every rank is alive."""

    def _answer(self, message: bytes) -> list[Any]:
        call: Call[Rank, Any] = pickle.loads(message)
        # A call has succeeded only when it has on every rank, so the first rank always waits for the others.
        return self._ranks.gather_on_first(call(self))

    def _check_stop(self) -> None:
        """The first rank decides for all, or the others would wait for it in a collective."""
        should_stop = self._ask_to_stop is not None and self._ask_to_stop().result()
        if self._ranks.broadcast(should_stop):
            raise Stopped


class RankProcess:
    """A child of the run that is to be a rank."""

    def __init__(self) -> None:
        # A signal may go to every process of a job, and a terminal may close. The run then needs its ranks to save.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        sys.stdout = sys.stderr = streams.forgiving(2)
        self._rank: Rank

    def join(self, timeout: float, rendezvous: Rendezvous | None) -> None:
        """Join the process group as its first rank."""
        self._rank = Rank(timeout, rendezvous)

    def follow(self, timeout: float, rendezvous: Rendezvous | None) -> None:
        """Join the process group as a later rank. It returns only when the rank is dismissed."""
        Rank(timeout, rendezvous).follow()

    def lead(self, messages: list[bytes], ask_to_stop: AskToStop) -> list[Any]:
        return self._rank.lead(messages, ask_to_stop)

    def dismiss(self) -> None:
        self._rank.dismiss()
