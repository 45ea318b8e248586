"""The source of episodes in a supervised run: each group is one written example."""

import numpy as np

from skerry.chat.demonstrations import Demonstrator
from skerry.chat.messages import opening
from skerry.chat.rows import tools_of, variables_of
from skerry.config import Config
from skerry.errors import BadMessages, MediaUnresolved, RunError, UsageError
from skerry.records import Episode, Group, Task
from skerry.rollout.best_episodes import BestEpisodes
from skerry.rollout.plan import PlayGroup
from skerry.run.episode_source import EvaluationContext
from skerry.run.model_files import ModelFiles
from skerry.run.sft_data import Examples, SftData
from skerry.storage.events import LossMeasured
from skerry.training.step import token_logprobs


class SftSource:
    """An `EpisodeSource` that renders and tokenizes examples. Making it checks that the first of each set can be."""

    cleanup_seconds = 0.0

    def __init__(self, config: Config, data: SftData, files: ModelFiles) -> None:
        self.eval_sets = data.eval_sets
        self._config = config
        self._sets = data.sets
        self._demonstrator = Demonstrator(files.format, files.spec.max_context_tokens)
        for examples in data.sets:
            self._check(examples, files)

    def play_for_training(self) -> PlayGroup:
        async def play(group: Group) -> None:
            group.episodes = [self._episode(group.task)]

        return play

    def set_progress(self, step: int, steps: int) -> None:
        """No example depends on it."""

    async def evaluate_version(self, name: str, version: int, context: EvaluationContext) -> LossMeasured:
        """The mean loss of a held-out set's tokens."""
        examples = self.eval_sets[name]
        rows = min(len(examples), self._config.eval.max_tasks or len(examples))
        batch_size = self._config.sft.batch_size
        total_loss = 0.0
        token_counts: list[int] = []  # of each row that could be scored
        for start in range(0, rows, batch_size):
            context.show_status(f"eval/{name}: {start} of {rows}")
            tasks = [examples.task(index, index) for index in range(start, min(start + batch_size, rows))]
            groups = [Group(name, task, attempt=0, version=0, episodes=[self._episode(task)]) for task in tasks]
            logprobs = await token_logprobs(context.trainer, context.algorithm.build_batch(groups))
            total_loss -= float(logprobs.sum(dtype=np.float64))
            token_counts += [episode.action_tokens for group in groups for episode in group.usable]
        if not token_counts:
            raise RunError(f"No row of eval/{name} can be scored. {groups[0].episodes[0].error}")
        loss = total_loss / sum(token_counts)
        return LossMeasured(version=version, set=name, loss=loss, rows=rows, errors=rows - len(token_counts))

    def _check(self, examples: Examples, files: ModelFiles) -> None:
        if isinstance(examples, BestEpisodes):
            advice = "To train on its text, give the file that `skerry episodes` prints."
            files.check_vocabulary(examples.vocabulary, examples.folder, advice)
            return
        if examples.has_chats and not files.renderer.has_template:
            raise UsageError(
                "The rows are chats, but the model has no chat template. Set chat_template to a Jinja file."
            )
        first = self._episode(examples.task(0, 0))
        if first.drop_reason == "agent_error":
            raise UsageError(f"The first row cannot be rendered. {first.error}")

    def _episode(self, task: Task) -> Episode:
        if task.problem:
            return Episode(drop_reason="bad_row", error=task.problem)
        examples = self._sets[task.setup]
        if isinstance(examples, BestEpisodes):
            return self._demonstrator.fitted(examples.episode(task))
        try:
            row = task.row
            chat = opening(task, self._config.data.system)
            return self._demonstrator.episode(chat, examples.replies(row), tools_of(row), variables_of(row))
        except BadMessages as error:
            return Episode(drop_reason="agent_error", error=str(error))
        except MediaUnresolved as error:
            return Episode(drop_reason="vlm_media_unresolved", error=str(error))
