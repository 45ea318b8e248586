"""The [trackers] section: where else the metrics are sent."""

from typing import Annotated

from pydantic import Field

from skerry.config.types import Section


class TrackersConfig(Section):
    """Experiment trackers that get the run's metrics."""

    tensorboard: bool = False
    """Write the metrics for TensorBoard, to `tensorboard/` in the run's folder."""
    wandb: Annotated[str, Field(min_length=1)] | None = None
    """The name of the W&B project to send the metrics to."""

    def chosen(self) -> dict[str, str | None]:
        """The trackers that are on: each one's name, with its project if it has one."""
        projects: dict[str, str | None] = {}
        if self.tensorboard:
            projects["TensorBoard"] = None
        if self.wandb:
            projects["W&B"] = self.wandb
        return projects
