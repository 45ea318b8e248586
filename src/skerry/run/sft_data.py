"""The examples of a supervised run, found and checked before any model loads."""

from skerry.config import Config, Source
from skerry.data.examples import ExampleSet
from skerry.errors import UsageError
from skerry.rollout.best_episodes import BestEpisodes
from skerry.run.inputs import check_model_folder, held_out
from skerry.storage import event_log

Examples = ExampleSet | BestEpisodes


class SftData:
    """The sets of examples for training and evaluation. A task's `setup` is the index of its set in `sets`."""

    def __init__(self, config: Config, began_in_format_1: bool = False) -> None:
        check_model_folder(config.model)
        if config.replay:
            raise UsageError("replay is for `skerry train`. To learn from a run's episodes, set data.train to it.")
        if not config.data.train:
            raise UsageError("data.train is required: a file, a folder, a hub id or a run's folder.")

        self._config = config
        self.sets: list[Examples] = []
        self.train_sets = [self._add(source, "data.train") for source in config.data.train]
        self.eval_sets = {name: self._add(source, "data.eval") for name, source in config.data.eval.items()}
        self.eval_sets |= held_out(self.train_sets, config.data.holdout, holdout_by_row=began_in_format_1)
        self.has_images = any(examples.has_images for examples in self.sets)

    def _add(self, source: Source, setting: str) -> Examples:
        index = len(self.sets)
        if event_log.is_run(source.path):
            self.sets.append(BestEpisodes(source, self._config.sft.min_reward, index))
        else:
            self.sets.append(ExampleSet(source, self._config, setting, index))
        return self.sets[index]
