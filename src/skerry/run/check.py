"""`skerry check`: what a run would do, from one real group."""

import shutil
import statistics
import textwrap
from collections.abc import Callable

import psutil
import torch

from skerry.chat.messages import normalise, opening
from skerry.config import Config
from skerry.data.order import TaskOrder
from skerry.errors import ContextOverflow, Refusal, RunError
from skerry.records import Group, Task
from skerry.run import memory
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles
from skerry.run.rollout_runner import RolloutRunner

MEASURED_PROMPTS = 500
SHOWN_CHARACTERS = 2000


async def check(
    config: Config, inputs: Inputs, files: ModelFiles, actor: RolloutRunner, say: Callable[..., None]
) -> None:
    """Raises if the group could not be trained."""
    order, rollout = TaskOrder(inputs.train_sets, config.seed, config.data.shuffle), config.rollout
    held_out = "".join(f", {len(tasks):,} in eval/{name}" for name, tasks in inputs.eval_sets.items())
    say(
        f"Tasks: {order.epoch_size:,} for training{held_out}" if config.data.train else "Tasks: made by the agent",
        "bold",
    )
    group = Group("check", order[0], 0, 0)
    await actor.training_player()(group)
    contexts = [episode.turns[0].context for episode in group.episodes if episode.turns]
    if contexts:
        say("\nThe first prompt, as the model reads it", "bold")
        say(textwrap.indent(_shortened(files.renderer.decode(contexts[0], special=True), SHOWN_CHARACTERS), "  "))
    _show_group(group, say)
    tasks = [order[position] for position in range(min(order.epoch_size, MEASURED_PROMPTS))]
    limit = actor.engine.capacity
    measured = [length for task in tasks if (length := _length(task, inputs, files, limit))]
    lengths = measured or [len(context) for context in contexts] or [0]
    say(f"\nThe lengths of {len(lengths)} prompts", "bold")
    say(
        f"  median {statistics.median(lengths):.0f} tokens, longest {max(lengths)}; the limit with the reply is {limit}"
    )
    dropped = sum(length >= limit for length in lengths)
    cramped = sum(length < limit < length + rollout.max_new_tokens for length in lengths)
    # No prompt could leave room for a reply that is as long as the context.
    if dropped or (cramped and rollout.max_new_tokens < limit):
        say(f"  {dropped} would be dropped, and {cramped} leave less than rollout.max_new_tokens.", "yellow")
    _show_memory(config, files, max(lengths), say)
    if all(episode.has_timed_out_unscored for episode in group.episodes):
        raise RunError(f"Every episode of the group timed out.\n{group.episodes[0].error}")
    if len(group.usable) < rollout.min_group_size:
        cause = next((episode.error for episode in group.episodes if episode.error), "Every reward was None.")
        raise RunError(f"{len(group.usable)} of the group's {len(group.episodes)} episodes could be trained.\n{cause}")


def _show_group(group: Group, say: Callable[..., None]) -> None:
    answer = "" if group.task.answer is None else f" (the answer is {_shortened(repr(group.task.answer), 60)})"
    say(f"\nOne group{answer}", "bold")
    for episode in group.episodes:
        verdict = episode.drop_reason or ("no reward" if episode.reward is None else f"reward {episode.reward:.3g}")
        facts = f"  {verdict:<13} {episode.action_tokens:>4} tokens{', cut off' if episode.truncated else '':<10}"
        say(facts + _shortened(repr(episode.completion), max(40, shutil.get_terminal_size().columns - len(facts))))
    if len(group.usable) > 1 and len({episode.reward for episode in group.usable} - {None}) == 1:
        say("  All got the same reward. If most groups do, nothing will be learnt.", "yellow")
    if 2 * sum(episode.truncated for episode in group.episodes) > len(group.episodes):
        say("  Most were cut off. If they need more room, raise rollout.max_new_tokens.", "yellow")


def _show_memory(config: Config, files: ModelFiles, longest: int, say: Callable[..., None]) -> None:
    parts, device = memory.estimate(config, files.spec, longest), files.spec.device
    total = sum(parts.values())
    there = psutil.virtual_memory().total if device == "cpu" else torch.cuda.mem_get_info(device)[1]
    say(
        f"\nMemory: about {total / 1e9:.1f} GB of the {there / 1e9:.0f} GB on {device}, in {files.spec.precision}",
        "bold",
    )
    say("  " + ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size))
    if total > there:
        say("  That will not fit. Set lora.rank, or lower trainer.micro_batch_tokens.", "yellow")


def _length(task: Task, inputs: Inputs, files: ModelFiles, limit: int) -> int | None:
    """None if only running the agent would tell."""
    agent, images = inputs.casts[task.cast].agent, dict[str, bytes]()
    if not agent.needs_prompt or task.problem:
        return None
    try:
        text = files.renderer.render(normalise(opening(task, agent.system), images), agent.tools)
        return len(files.renderer.encode(text, None, images, {}, limit))
    except ContextOverflow as overflow:
        return overflow.tokens
    except Refusal:
        return None


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[-most // 2 + 2 :]}"
