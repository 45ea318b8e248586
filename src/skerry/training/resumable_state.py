"""The tensors that a resume needs besides the policy's own files: the optimizers, the critic and an adapter."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from skerry.errors import UsageError
from skerry.models import lora
from skerry.models.policy import Policy
from skerry.models.routers import routers
from skerry.training import trainer_state
from skerry.training.distributed.ranks import Ranks
from skerry.training.micro_batches import TrainedModel
from skerry.training.models import Models
from skerry.training.optimizer import Optimizer
from skerry.training.trainer_state import Entry


class ResumableState:
    """Names those tensors, as "policy.PARAMETER" or "critic.PARAMETER/MOMENT"."""

    def __init__(self, models: Models, optimizers: Mapping[TrainedModel, Optimizer]) -> None:
        self._optimizers = optimizers
        # Each trained model's root module, and the language model in it.
        self._trained: dict[TrainedModel, tuple[nn.Module, Policy]] = {"policy": (models.policy.model, models.policy)}
        if models.critic:
            self._trained["critic"] = (models.critic, models.critic.body)

    def tensors(self) -> dict[str, Entry]:
        """The live tensors, so that writing to them restores the state."""
        state: dict[str, Entry] = {}
        for name, (root, body) in self._trained.items():
            own = self._optimizers[name].state()
            if name == "critic" or body.adapter:  # an adapter is small, and is read back from here
                own |= _learned_parameters(root, body)
            state |= {f"{name}.{key}": tensor for key, tensor in own.items()}
        return state

    def restore(self, checkpoint: Path, ranks: Ranks) -> None:
        """Read the state. What the checkpoint's run did not train starts fresh: a router, a tower, or a critic."""
        state = self.tensors()
        stored = trainer_state.load(state, checkpoint, ranks)
        trained_before = {key.partition(".")[0] for key in stored}
        may_be_new = {
            f"{name}.{parameter}"
            for name, (root, body) in self._trained.items()
            for parameter in _router_parameters(root, body) | _tower_parameters(root, body)
        }
        for key in sorted(state.keys() - stored):
            is_of_new_critic = key.startswith("critic.") and "critic" not in trained_before
            if not is_of_new_critic and key.partition("/")[0] not in may_be_new:
                raise UsageError(f"{checkpoint} holds no {key}. Resume with the model and the adapter that it had.")


def _tower_parameters(root: nn.Module, body: Policy) -> set[str]:
    """The names in `root` of the parameters that are trained or not as `trainer.train_vision` says."""
    if not body.vision or body.adapter:  # an engine reads the checkpoint's adapter, so that must not grow
        return set()
    return {name for name, parameter in root.named_parameters() if parameter in body.vision.tower}


def _router_parameters(root: nn.Module, body: Policy) -> set[str]:
    """The names in `root` of the parameters that are trained or not as `trainer.freeze_router` says."""
    in_routers = {parameter for router in routers(body.model) for parameter in router.parameters()}
    names = {name for name, parameter in root.named_parameters() if parameter in in_routers}
    return set(filter(lora.is_factor, names)) if body.adapter else names


def _learned_parameters(root: nn.Module, body: Policy) -> dict[str, Tensor]:
    """The parameters that training may have changed. A router that is frozen now may have been trained before."""
    of_routers = _router_parameters(root, body)
    return {
        name: parameter.detach()
        for name, parameter in root.named_parameters()
        if parameter.requires_grad or name in of_routers
    }
