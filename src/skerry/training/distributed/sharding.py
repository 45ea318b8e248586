"""FSDP2, applied to a model from outside."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard, register_fsdp_forward_method

from skerry.models.critic import Critic
from skerry.models.loading import decoder_layers
from skerry.models.policy import Policy
from skerry.training.distributed.ranks import Ranks


def shard(root: Policy | Critic, ranks: Ranks, offload: bool) -> None:
    """Shard a model over the ranks, and run the check that it could not run before.

    Each decoder layer is handed out by the rank that read it. All else, tied weights too, is one group in the root.
    """
    policy = root.body if isinstance(root, Critic) else root
    where = CPUOffloadPolicy(pin_memory=policy.device.type == "cuda") if offload else OffloadPolicy()

    assert ranks.mesh is not None
    mesh = ranks.mesh["data"]

    def apply(module: nn.Module) -> None:
        # A root that kept its weights after a forward without gradients would miss the next update.
        sharded = fully_shard(module, mesh=mesh, offload_policy=where, reshard_after_forward=True)
        # A token's weight in the loss holds the whole denominator already.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    layers = decoder_layers(policy.model).values()
    for number, layer in enumerate(layers):
        for tensor in [*layer.parameters(), *layer.buffers()]:
            tensor.data = tensor.data.to(policy.device).contiguous()
            dist.broadcast(tensor.data, number % ranks.count)
        apply(layer)
    in_layers = {module for layer in layers for module in layer.modules()}
    outside = [module for module in root.modules() if module not in in_layers]

    def make_gradients(*_: object) -> None:
        # The ranks must reduce the same tensors, and the head adds into a gradient that is there.
        for parameter in (parameter for module in outside for parameter in module.parameters(recurse=False)):
            if parameter.requires_grad and parameter.grad is None and torch.is_grad_enabled():
                parameter.grad = torch.zeros_like(parameter)

    apply(root)
    root.register_forward_pre_hook(make_gradients)
    register_fsdp_forward_method(root, "verify_forward")
    register_fsdp_forward_method(root, "probe")
    root.verify_forward()
