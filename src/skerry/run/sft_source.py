"""The side of a supervised run that stands in for the actor: it fills groups with written examples."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from skerry.chat.demonstrations import Demonstrator
from skerry.chat.messages import opening
from skerry.config import Config, Source
from skerry.data.examples import ExampleSet
from skerry.errors import BadMessages, MediaUnresolved, RunError, UsageError
from skerry.records import Episode, Group, Task
from skerry.rollout.best_episodes import BestEpisodes
from skerry.run.inputs import check_model_folder, held_out
from skerry.storage import event_log

if TYPE_CHECKING:
    from skerry.run.model_files import ModelFiles


class SftSource:
    """Making one reads and checks the data. `prepare` gives it the tokenizer."""

    def __init__(self, config: Config, began_in_format_1: bool = False) -> None:
        check_model_folder(config.model)
        if config.replay:
            raise UsageError("replay is for `skerry train`. To learn from a run's episodes, set data.train to it.")
        if not config.data.train:
            raise UsageError("data.train is required: a file, a folder, a hub id or a run's folder.")
        self._config, self._sets = config, list[ExampleSet | BestEpisodes]()
        self.train_sets = [self._add(source, "data.train") for source in config.data.train]
        self.eval_sets = {name: self._add(source, "data.eval") for name, source in config.data.eval.items()}
        self.eval_sets |= held_out(self.train_sets, config.data.holdout, holdout_by_row=began_in_format_1)
        self.has_images = any(examples.has_images for examples in self._sets)

    def prepare(self, files: "ModelFiles") -> None:
        self._demonstrator = Demonstrator(files.renderer, files.stop_ids, files.spec.max_context_tokens)
        for examples in self._sets:
            if isinstance(examples, BestEpisodes):
                advice = "To train on its text, give the file that `skerry episodes` prints."
                files.check_vocabulary(examples.vocabulary, examples.folder, advice)
            elif examples.has_chats and not files.renderer.has_template:
                raise UsageError(
                    "The rows are chats, but the model has no chat template. Set chat_template to a Jinja file."
                )
            elif (first := self._episode(examples.task(0, 0))).drop_reason == "agent_error":
                raise UsageError(f"The first row cannot be rendered. {first.error}")

    async def play(self, group: Group) -> None:
        group.episodes = [self._episode(group.task)]

    async def measure_loss(
        self, name: str, logprob: Callable[[list[Group]], Awaitable[float]], status: Callable[[str], None]
    ) -> event_log.Event:
        """The mean loss of a held-out set's tokens."""
        examples, size = self.eval_sets[name], self._config.sft.batch_size
        rows, total, lengths = min(len(examples), self._config.eval.max_tasks or len(examples)), 0.0, list[int]()
        for start in range(0, rows, size):
            status(f"eval/{name}: {start} of {rows}")
            tasks = [examples.task(index, index) for index in range(start, min(start + size, rows))]
            groups = [Group(name, task, 0, 0, [self._episode(task)]) for task in tasks]
            total -= await logprob(groups)
            lengths += [episode.action_tokens for group in groups for episode in group.usable]
        if not lengths:
            raise RunError(f"No row of eval/{name} can be scored. {groups[0].episodes[0].error}")
        return {"event": "loss_measured", "loss": total / sum(lengths), "rows": rows, "errors": rows - len(lengths)}

    def _add(self, source: Source, setting: str) -> ExampleSet | BestEpisodes:
        if event_log.is_run(source.path):
            self._sets.append(BestEpisodes(source, self._config.sft.min_reward, len(self._sets)))
        else:
            self._sets.append(ExampleSet(source, self._config, setting, len(self._sets)))
        return self._sets[-1]

    def _episode(self, task: Task) -> Episode:
        examples = self._sets[task.cast]
        if task.problem:
            return Episode(drop_reason="bad_row", error=task.problem)
        if isinstance(examples, BestEpisodes):
            return self._demonstrator.fitted(examples.episode(task))
        try:
            chat = opening(task, self._config.data.system)
            return self._demonstrator.episode(chat, examples.replies(task.row), task.row.get("tools") or ())
        except BadMessages as error:
            return Episode(drop_reason="agent_error", error=str(error))
        except MediaUnresolved as error:
            return Episode(drop_reason="vlm_media_unresolved", error=str(error))
