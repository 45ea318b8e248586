"""The [sft] section: supervised fine-tuning."""

from pydantic import PositiveInt

from skerry.config.types import Section


class SftConfig(Section):
    """Supervised fine-tuning. Only `skerry sft` reads these."""

    batch_size: PositiveInt = 16
    """The number of rows in one step."""
    messages: str = "messages"
    """The column that holds whole conversations. The loss is on their assistant turns."""
    completion: str | None = None
    """For rows without a conversation: the column that holds the reply to `data.prompt`. By default "completion", or
    else `data.answer`."""
    min_reward: float | None = None
    """Train only on examples with at least this reward. It applies to a run's episodes, and to rows with a "reward"
    column. By default a run's correct episodes are used, and all rows of a file."""
