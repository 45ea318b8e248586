"""Finds the routers of a mixture of experts: the layers that choose among the experts."""

from torch import nn


def routers(model: nn.Module) -> list[nn.Module]:
    """The model's routers. transformers calls one "router", or "gate" when it stands beside "experts"."""
    found = []
    for module in model.modules():
        children = dict(module.named_children())
        if "router" in children:
            found.append(children["router"])
        if "gate" in children and "experts" in children:
            found.append(children["gate"])
    return found
