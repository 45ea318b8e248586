"""Where a mixture of experts chooses among them."""

from torch import nn


def routers(model: nn.Module) -> list[nn.Module]:
    """transformers calls one "router", or "gate" when it stands beside "experts"."""
    found = []
    for module in model.modules():
        children = dict(module.named_children())
        names = ("router", "gate") if "experts" in children else ("router",)
        found += [children[name] for name in names if name in children]
    return found
