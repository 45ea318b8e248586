"""`skerry check`: what a run would do, from one real group."""

import shutil
import statistics
import textwrap
from typing import NamedTuple

import psutil
import torch

from skerry.chat.messages import normalise, opening
from skerry.chat.rows import variables_of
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


class Line(NamedTuple):
    """A line of the report."""

    text: str
    style: str | None = None


class Check:
    """Samples one group, and writes a report into `lines`."""

    def __init__(self, config: Config, inputs: Inputs, files: ModelFiles) -> None:
        self.lines: list[Line] = []
        self._config = config
        self._inputs = inputs
        self._files = files
        self._order = TaskOrder(inputs.train_sets, config.seed, config.data.shuffle)

    async def run(self, runner: RolloutRunner) -> None:
        """Raises if the group could not be trained. The lines so far are there even then."""
        self._report_tasks()
        group = Group("check", self._order[0], attempt=0, version=0)
        await runner.play_for_training()(group)
        self._report_prompt(group)
        self._report_group(group)
        longest_prompt = self._report_lengths(group, runner.engine.capacity)
        self._report_memory(longest_prompt)

        if all(episode.has_timed_out_unscored for episode in group.episodes):
            raise RunError(f"Every episode of the group timed out.\n{group.episodes[0].error}")
        if len(group.usable) < self._config.rollout.min_group_size:
            cause = next((episode.error for episode in group.episodes if episode.error), "Every reward was None.")
            usable = f"{len(group.usable)} of the group's {len(group.episodes)} episodes"
            raise RunError(f"{usable} could be trained.\n{cause}")

    def _report_tasks(self) -> None:
        if not self._config.data.train:
            self.lines.append(Line("Tasks: made by the agent", "bold"))
            return
        held_out = "".join(f", {len(tasks):,} in eval/{name}" for name, tasks in self._inputs.eval_sets.items())
        self.lines.append(Line(f"Tasks: {self._order.epoch_size:,} for training{held_out}", "bold"))

    def _report_prompt(self, group: Group) -> None:
        context = next((episode.turns[0].context for episode in group.episodes if episode.turns), None)
        if context is not None:
            self._heading("The first prompt, as the model reads it")
            text = self._files.renderer.decode(context, special=True)
            self._say(_shortened(text, SHOWN_CHARACTERS))

    def _report_group(self, group: Group) -> None:
        answer = "" if group.task.answer is None else f" (the answer is {_shortened(repr(group.task.answer), 60)})"
        self._heading(f"One group{answer}")
        for episode in group.episodes:
            verdict = episode.drop_reason or ("no reward" if episode.reward is None else f"reward {episode.reward:.3g}")
            facts = f"{verdict:<13} {episode.action_tokens:>4} tokens{', cut off' if episode.truncated else '':<10}"
            room = max(40, shutil.get_terminal_size().columns - len(facts) - 2)
            self._say(facts + _shortened(repr(episode.reply.completion), room))
        if len(group.usable) > 1 and len({episode.reward for episode in group.usable} - {None}) == 1:
            self._say("All got the same reward. If most groups do, nothing will be learnt.", "yellow")
        if 2 * sum(episode.truncated for episode in group.episodes) > len(group.episodes):
            self._say("Most were cut off. If they need more room, raise rollout.max_new_tokens.", "yellow")

    def _report_lengths(self, group: Group, limit: int) -> int:
        """Returns the longest prompt's tokens."""
        tasks = [self._order[position] for position in range(min(self._order.epoch_size, MEASURED_PROMPTS))]
        measured = [length for task in tasks if (length := self._prompt_tokens(task, limit))]
        sampled = [len(episode.turns[0].context) for episode in group.episodes if episode.turns]
        lengths = measured or sampled or [0]
        median = statistics.median(lengths)
        self._heading(f"The lengths of {len(lengths)} prompts")
        self._say(f"median {median:.0f} tokens, longest {max(lengths)}; the limit with the reply is {limit}")

        max_new_tokens = self._config.rollout.max_new_tokens
        dropped = sum(length >= limit for length in lengths)
        cramped = sum(length < limit < length + max_new_tokens for length in lengths)
        # No prompt could leave room for a reply that is as long as the context.
        if dropped or (cramped and max_new_tokens < limit):
            self._say(f"{dropped} would be dropped, and {cramped} leave less than rollout.max_new_tokens.", "yellow")
        return max(lengths)

    def _report_memory(self, longest_prompt: int) -> None:
        spec = self._files.spec
        present = psutil.virtual_memory().total if spec.device == "cpu" else torch.cuda.mem_get_info(spec.device)[1]
        has_engine = self._config.engine.backend == "embedded"
        estimate = memory.estimate(self._config, spec, longest_prompt, present, has_engine)
        needed = estimate.total
        self._heading(
            f"Memory: about {needed / 1e9:.1f} GB of the {present / 1e9:.0f} GB on {spec.device}, in {spec.precision}"
        )
        self._say(", ".join(f"{name} {size / 1e9:.1f}" for name, size in estimate.parts.items()))
        if needed > present:
            self._say("That will not fit. `skerry plan` finds settings with which it would.", "yellow")

    def _prompt_tokens(self, task: Task, limit: int) -> int | None:
        """The length of a task's first prompt, or None if only running the agent would tell."""
        agent = self._inputs.setups[task.setup].agent
        if not agent.needs_prompt or task.problem:
            return None
        renderer = self._files.renderer
        images: dict[str, bytes] = {}
        try:
            messages = normalise(opening(task, agent.system), images)
            text = self._files.format.prompt(messages, agent.tools_for(task), variables_of(task.row))
            return len(renderer.encode(text, None, images, {}, limit))
        except ContextOverflow as overflow:
            return overflow.tokens
        except Refusal:
            return None

    def _heading(self, text: str) -> None:
        self.lines.append(Line(f"\n{text}", "bold"))

    def _say(self, text: str, style: str | None = None) -> None:
        self.lines.append(Line(textwrap.indent(text, "  "), style))


def _shortened(text: str, most: int) -> str:
    """The text, without its middle if it has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[-most // 2 + 2 :]}"
