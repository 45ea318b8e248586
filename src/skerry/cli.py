"""The `skerry` command. It imports what a subcommand needs only when that runs, so that help is instant."""

import argparse
import json
import os
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import skerry
from skerry.errors import SkerryError, UsageError, system_errors
from skerry.workers import garbage_collection

# The commands that take a config file and settings as flags.
WITH_SETTINGS = {
    "check": "check the settings, tasks and agent on one real group, without training",
    "plan": "say whether a job fits in memory, and which settings would make it fit; exit 1 if it does not",
    "train": "train a model; the same command resumes an unfinished run",
    "sft": "train on written replies, as a warm start; the same command resumes",
    "eval": "score a model on data.eval, and print the metrics as JSON",
    "syncer": "be the meeting point of islands; the same command resumes",
}
PLAN_OPTIONS = ("gpu-memory", "gpus", "tokens")  # flags that are no settings


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    garbage_collection.owns_process = argv is None
    try:
        with system_errors():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except SkerryError as error:
        from skerry.telemetry.console import Console

        Console(live=False).say(f"skerry: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. This stops Python from complaining as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _run(argv: list[str]) -> int:
    flags: dict[str, str] = {}
    if argv and argv[0] in WITH_SETTINGS:
        argv, flags = _split_flags(argv)
        argv += [f"--{key}={flags.pop(key)}" for key in PLAN_OPTIONS if key in flags and argv[0] == "plan"]
    arguments = _parser().parse_args(argv)

    match arguments.command:
        case "plan":
            from skerry.config import loading

            config = loading.load(arguments.config, flags)
            plan = skerry.plan(config, arguments.gpu_memory, arguments.gpus, arguments.tokens)
            _print([plan], str)
            return 0 if plan.fits else 1
        case command if command in WITH_SETTINGS:
            _run_with_settings(command, arguments.config, flags)
        case "init":
            _init(Path(arguments.folder))
        case "dashboard":
            _dashboard([Path(run) for run in arguments.runs], arguments.port, arguments.export)
        case "track":
            from skerry.telemetry.trackers import fill_in

            fill_in(Path(arguments.run), arguments.tensorboard, arguments.wandb)
        case "metrics":
            import orjson

            _print(skerry.metrics(arguments.run), lambda row: orjson.dumps(row).decode())
        case "episodes":
            _print(skerry.episodes(arguments.run, step=arguments.step, eval=arguments.eval, tokens=arguments.tokens))
        case "audit":
            report = skerry.audit(*arguments.runs)
            _print([report])
            return 0 if report["balanced"] else 1
    return 0


def _run_with_settings(command: str, config_file: str, flags: dict[str, str]) -> None:
    from skerry.config import loading

    config = loading.load(config_file, flags)
    match command:
        case "check":
            skerry.check(config)
        case "train":
            skerry.train(config)
        case "sft":
            skerry.sft(config)
        case "eval":
            _print([skerry.evaluate(config)])
        case "syncer":
            skerry.syncer(config)


def _init(folder: Path) -> None:
    from skerry.starter import init

    files = init(folder)
    config_file = shlex.quote(str(files[0]))
    print(f"Wrote {', '.join(map(str, files))}. Next:\n  skerry check {config_file}\n  skerry train {config_file}")


def _dashboard(runs: list[Path], port: int | None, export_file: str | None) -> None:
    if export_file:
        from skerry.telemetry.dashboard.export import export

        export(runs, Path(export_file))
    else:
        from skerry.telemetry.dashboard.server import serve

        serve(runs, port)


def _print(records: Iterable[object], encode: Callable[[object], str] = json.dumps) -> None:
    """Print each record as a line of JSON."""
    for record in records:
        print(encode(record))
    sys.stdout.flush()


def _split_flags(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out `--key value` and `--key=value`. Keys are open-ended (a reward's name), so argparse cannot."""
    rest = []
    flags = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--") or word == "--help":
            rest.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        if equals:
            flags[key] = value
        elif key == "debug" and words[:1] not in (["true"], ["false"]):  # the one switch that needs no value
            flags[key] = "true"
        elif words and not words[0].startswith("--"):
            flags[key] = words.pop(0)
        else:
            raise UsageError(f"{word} needs a value. A switch takes true or false.")
    return rest, flags


class _Parser(argparse.ArgumentParser):
    """A parser that raises on a mistake, and whose help lists the settings where a command takes them."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        lists_settings = self.prog.split()[-1] in WITH_SETTINGS
        return super().format_help() + (_settings_help() if lists_settings else "")


def _settings_help() -> str:
    from skerry.config.loading import described

    lines = ["", "settings (in the file, or as flags, which win):"]
    for key, default, meaning in described():
        lines.append(f"  --{key} {default}".rstrip())
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return "\n".join(lines) + "\n"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="skerry", description=skerry.__doc__, epilog="`skerry train --help` lists every setting.")
    parser.add_argument("--version", action="version", version=skerry.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, meaning: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=meaning, description=meaning, usage=usage)

    init = command("init", "write a small working project")
    init.add_argument("folder", metavar="FOLDER", help="where to put it")

    for name, meaning in WITH_SETTINGS.items():
        with_settings = command(name, meaning, usage="%(prog)s CONFIG.toml [--section.key VALUE ...]")
        with_settings.add_argument("config", metavar="CONFIG.toml", help="the settings")

    plan = commands.choices["plan"]
    plan.add_argument("--gpu-memory", type=float, metavar="GIB", help="of each GPU; by default, plan for this machine")
    plan.add_argument("--gpus", type=int, help="how many there are")
    plan.add_argument(
        "--tokens",
        type=int,
        help="in the longest sequence; by default rollout.max_context_tokens, or else 1,024 and the longest reply",
    )

    dashboard = command("dashboard", "show runs on a live page")
    dashboard.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or a folder of runs")
    dashboard.add_argument("--port", type=int, help="on loopback; by default 7434, or any free one")
    dashboard.add_argument("--export", metavar="FILE.html", help="write one self-contained file instead")

    track = command("track", "fill in TensorBoard or W&B from a run")
    track.add_argument("run", metavar="RUN", help="a run's folder")
    track.add_argument("--tensorboard", action="store_true", help="write tensorboard/ in that folder")
    track.add_argument("--wandb", metavar="PROJECT", help="send it to this project")

    metrics = command("metrics", "print one JSON object a step")
    metrics.add_argument("run", metavar="RUN", help="a run's folder")

    episodes = command("episodes", "print one JSON object an episode")
    episodes.add_argument("run", metavar="RUN", help="a run's folder")
    episodes.add_argument("--step", type=int, help="only this step's")
    episodes.add_argument("--eval", action="store_true", help="the evaluations' episodes instead of training's")
    episodes.add_argument("--tokens", action="store_true", help="with each turn's ids, log-probs and versions")

    audit = command("audit", "count where every group and episode went; exit 1 if that does not add up")
    audit.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    return parser
