"""One CapsNet, pluggable routers, and tables that say whether routing helps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsbench.model.losses import margin_loss, spread_loss
    from capsbench.routing.registry import make_router
    from capsbench.routing.router import Capsules, Router, Shape, squash
    from capsbench.routing.votes import Gaussians, Votes
    from capsbench.runs.trained import load

__version__ = "0.1.0"
__all__ = [
    "Capsules",
    "Gaussians",
    "Router",
    "Shape",
    "Votes",
    "load",
    "make_router",
    "margin_loss",
    "spread_loss",
    "squash",
]

_HOMES = ("routing.router", "routing.votes", "routing.registry", "model.losses", "runs.trained")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the report never load torch."""
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"capsbench.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'capsbench' has no attribute {name!r}")
