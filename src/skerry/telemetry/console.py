"""The live progress display, on standard error. Like every report, it knows only the tape's events."""

import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, TextIO, cast

from rich.console import Console as Terminal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from skerry.errors import printable
from skerry.storage.event_log import Event
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metrics import MetricsReader, Row

QUIET_STEPS = 50
COLUMNS = {
    "rollout/episode_raw_reward": "reward {:.3f}",
    "rollout/response_len/mean": "length {:.1f}",
    "rollout/truncated_ratio": "cut off {:.0%}",
    "train/teacher_kl": "KL to teacher {:.3f}",
    "train/critic/loss": "value loss {:.3g}",
    "train/entropy": "entropy {:.2f}",
    "train/grad_norm": "grad {:.3g}",
    "perf/step_time": "{:.1f} s",
}


class LastingStream:
    """A standard stream that never fails: once its terminal or its reader is gone, it discards what is written."""

    def __init__(self, stream: TextIO, on_closed_pipe: Callable[[], None]) -> None:
        self._stream = stream
        self._on_closed_pipe = on_closed_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # On the descriptor, so that other writers and Python's last flush do not fail either.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                self._on_closed_pipe()
        return len(text)

    def flush(self) -> None:
        """Each write has flushed."""


class Console:
    """What a command shows while it works. `on_closed_pipe` is called when the program that reads it has ended."""

    def __init__(
        self, live: bool = True, stderr: bool = True, on_closed_pipe: Callable[[], None] = lambda: None
    ) -> None:
        stream = cast(TextIO, LastingStream(sys.stderr if stderr else sys.stdout, on_closed_pipe))
        self._terminal = Terminal(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()),
            TextColumn("{task.description}", markup=False),
            console=self._terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not (live and self._terminal.is_terminal),
        )
        self._task = self._bar.add_task("loading", total=None)
        self._reader, self._diagnosis = MetricsReader(), Diagnosis()
        self._found_at: dict[str, float] = {}
        self._running: set[str] = set()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._bar.live.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._terminal.print(printable(text), style=style)

    def status(self, text: str) -> None:
        self._bar.update(self._task, description=printable(text))

    def catch_up(self, history: Iterable[Event]) -> None:
        for event in history:
            if (row := self._reader.feed(event)) and event["event"] == "step_trained":
                self._diagnosis.add(row)

    def __call__(self, event: Event) -> None:
        row = self._reader.feed(event)
        match event["event"]:
            case "run_started" | "run_resumed":
                self._bar.reset(self._task, total=event["steps"] or None, completed=event["step"])
            case "group_started" | "group_settled" | "group_dropped" as kind:
                (self._running.add if kind == "group_started" else self._running.discard)(event["group"])
                self.status(f"{len(self._running)} groups running" if self._running else "training")
            case "step_trained" if row:
                self._bar.update(self._task, completed=event["step"])
                self.say(_step_line(row))
                self._diagnose(row)
            case "evaluated" | "loss_measured" as kind if row:
                name = f"eval/{event['set']}"
                errors = f"  ({row[f'{name}-error_ratio']:.1%} errors)" if row[f"{name}-error_ratio"] else ""
                name += "" if kind == "evaluated" else "-loss"
                self.say(f"step {row['step']:<4} {name} {row[name]:.3f}{errors}", "bold")
            case "round_merged":
                self._bar.update(self._task, completed=event["round"])
                merged = f"{', '.join(event['names'])} of {event['pool']} islands  {event['groups']} groups"
                self.say(f"round {event['round']:<4} {merged}  {event['bytes_in'] / 1e6:.1f} MB in")
            case "pool_join" | "pool_leave" as kind:
                self.say(
                    f"{event['name']} {'is in' if kind == 'pool_join' else 'has left'} the pool: {event['reason']}"
                )
            case "island_refused":
                self.say(f"{event['name']} was refused: {event['cause']}", "yellow")
            case "elastic_join":
                self.say(f"Joined the pool in round {event['round']}.")
            case "notice":
                self.say(event["text"], "yellow")

    def _diagnose(self, row: Row) -> None:
        """A finding is said once, and again only if it comes back after a long time."""
        self._diagnosis.add(row)
        for name, text in self._diagnosis.findings().items():
            if row["step"] - self._found_at.get(name, -math.inf) > QUIET_STEPS:
                self.say(text, "yellow")
            self._found_at[name] = row["step"]


def _step_line(row: Row) -> str:
    cells = [form.format(row[name]) for name, form in COLUMNS.items() if name in row]
    if "rollout/staleness/mean" not in row and "train/loss" in row:  # nothing was sampled: supervised training
        cells.insert(0, f"loss {row['train/loss']:.3f}")
    cells += [f"dropped {count} {name[16:]}" for name, count in row.items() if name.startswith("rollout/dropped/")]
    if row["train/skipped_updates"] or row.get("train/critic/skipped_updates"):
        cells.append("skipped: the gradient is not finite")
    elif not row["train/computed_tokens"]:
        warms_up = row.get("train/critic/computed_tokens") and not row["train/lr"]
        cells.append("the critic warms up" if warms_up else "no update: each group's rewards are all equal, or masked")
    return f"step {row['step']:<4} " + "  ".join(cells)
