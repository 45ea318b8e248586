"""The console: a command's messages and its progress bar, on standard error. It follows a run by its events."""

import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, TextIO, cast

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from skerry.errors import printable
from skerry.storage.events import (
    ElasticJoin,
    Evaluated,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    IslandRefused,
    LossMeasured,
    Notice,
    PoolJoin,
    PoolLeave,
    RoundMerged,
    Start,
    StepTrained,
)
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metric_rows import Row
from skerry.telemetry.metrics import MetricsReader

QUIET_STEPS = 50  # a finding is repeated only after it has been absent for longer than this
DROPPED_PREFIX = "rollout/dropped/"
# The metrics in a step's line, each with its format.
STEP_CELLS = {
    "rollout/episode_raw_reward": "reward {:.3f}",
    "rollout/response_len/mean": "length {:.1f}",
    "rollout/truncated_ratio": "cut off {:.0%}",
    "train/teacher_kl": "KL to teacher {:.3f}",
    "train/critic/loss": "value loss {:.3g}",
    "train/entropy": "entropy {:.2f}",
    "train/grad_norm": "grad {:.3g}",
    "perf/step_time": "{:.1f} s",
}


class FailSafeStream:
    """A standard stream that never fails: once its terminal or its reader is gone, it discards what is written."""

    def __init__(self, stream: TextIO, on_closed_pipe: Callable[[], None]) -> None:
        self._stream = stream
        self._on_closed_pipe = on_closed_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write and flush."""
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # The descriptor itself is redirected, so that other writers and Python's last flush do not fail either.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                self._on_closed_pipe()
        return len(text)

    def flush(self) -> None:
        """Do nothing, since each write has flushed."""


class Console:
    """What a command shows while it works. As the event log's listener, it is called with each new event.

    With `live`, a terminal also gets a progress bar. Without `stderr`, the text goes to standard output.
    `on_closed_pipe` is called when the program that reads the text has ended.
    """

    def __init__(
        self, live: bool = True, stderr: bool = True, on_closed_pipe: Callable[[], None] = lambda: None
    ) -> None:
        stream = FailSafeStream(sys.stderr if stderr else sys.stdout, on_closed_pipe)
        self._terminal = rich.console.Console(
            file=cast(TextIO, stream), markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not (live and self._terminal.is_terminal),
        )
        self._bar_task = self._bar.add_task("loading", total=None)

        self._metrics = MetricsReader()
        self._diagnosis = Diagnosis()
        self._last_found_at: dict[str, float] = {}  # each finding's latest step
        self._running_groups: set[str] = set()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the progress bar. Messages can still be printed."""
        self._bar.live.stop()

    def say(self, text: str, style: str | None = None) -> None:
        """Print a message, in one of rich's styles. Control characters are shown, and not obeyed."""
        self._terminal.print(printable(text), style=style)

    def status(self, text: str) -> None:
        """Show beside the progress bar what is being done."""
        self._bar.update(self._bar_task, description=printable(text))

    def catch_up(self, history: Iterable[Event]) -> None:
        """Take the events from before a resume, without showing them."""
        for event in history:
            row = self._metrics.feed(event)
            if row and isinstance(event, StepTrained):
                self._diagnosis.add(row)

    def __call__(self, event: Event) -> None:
        """Show a new event."""
        row = self._metrics.feed(event)
        match event:
            case Start():
                self._bar.reset(self._bar_task, total=event.steps or None, completed=event.step)
            case GroupStarted():
                self._running_groups.add(event.group)
                self._show_running_groups()
            case GroupSettled() | GroupDropped():
                self._running_groups.discard(event.group)
                self._show_running_groups()
            case StepTrained() if row:
                self._bar.update(self._bar_task, completed=event.step)
                self.say(_step_line(row))
                self._diagnose(row)
            case Evaluated() if row:
                self.say(_evaluation_line(row, event.set, f"eval/{event.set}"), "bold")
            case LossMeasured() if row:
                self.say(_evaluation_line(row, event.set, f"eval/{event.set}-loss"), "bold")
            case RoundMerged():
                self._bar.update(self._bar_task, completed=event.round)
                self.say(_round_line(event))
            case PoolJoin():
                self.say(f"{event.name} is in the pool: {event.reason}")
            case PoolLeave():
                self.say(f"{event.name} has left the pool: {event.reason}")
            case IslandRefused():
                self.say(f"{event.name} was refused: {event.cause}", "yellow")
            case ElasticJoin():
                self.say(f"Joined the pool in round {event.round}.")
            case Notice():
                self.say(event.text, "yellow")

    def _show_running_groups(self) -> None:
        count = len(self._running_groups)
        self.status(f"{count} groups running" if count else "training")

    def _diagnose(self, row: Row) -> None:
        """Say each new finding once, and again only if it comes back after a long time."""
        step = row["step"]
        self._diagnosis.add(row)
        for name, advice in self._diagnosis.findings().items():
            if step - self._last_found_at.get(name, -math.inf) > QUIET_STEPS:
                self.say(advice, "yellow")
            self._last_found_at[name] = step


def _step_line(row: Row) -> str:
    """The line for a training step: its main metrics, its drops, and why it made no update if it made none."""
    cells = []
    is_supervised = "rollout/staleness/mean" not in row  # nothing was sampled
    if is_supervised and "train/loss" in row:
        cells.append(f"loss {row['train/loss']:.3f}")

    cells += [template.format(row[name]) for name, template in STEP_CELLS.items() if name in row]
    for name, count in row.items():
        if name.startswith(DROPPED_PREFIX):
            cells.append(f"dropped {count} {name.removeprefix(DROPPED_PREFIX)}")

    if row["train/skipped_updates"] or row.get("train/critic/skipped_updates"):
        cells.append("skipped: the gradient is not finite")
    elif not row["train/computed_tokens"]:
        if row.get("train/critic/computed_tokens") and not row["train/lr"]:
            cells.append("the critic warms up")
        else:
            cells.append("no update: each group's rewards are all equal, or masked")

    return f"step {row['step']:<4} " + "  ".join(cells)


def _evaluation_line(row: Row, set_name: str, metric: str) -> str:
    line = f"step {row['step']:<4} {metric} {row[metric]:.3f}"
    if error_ratio := row[f"eval/{set_name}-error_ratio"]:
        line += f"  ({error_ratio:.1%} errors)"
    return line


def _round_line(event: RoundMerged) -> str:
    cells = [
        f"{', '.join(event.names)} of {event.pool} islands",
        f"{event.groups} groups",
        f"{event.bytes_in / 1e6:.1f} MB in",
    ]
    return f"round {event.round:<4} " + "  ".join(cells)
