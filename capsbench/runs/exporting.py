"""Letting `torch.export.save` store a model's output as a plain tuple, which loads without capsbench."""

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from capsbench.routing.router import Capsules

PLAIN_TUPLE = "builtins.tuple"


class _Exported(tuple[Tensor, Tensor]):
    """No named tuple, for which torch would store a class's name."""

    pose = property(lambda self: self[0])
    presence = property(lambda self: self[1])


pytree.register_pytree_node(
    _Exported, lambda pair: (list(pair), None), lambda pair, _: _Exported(pair), serialized_type_name=PLAIN_TUPLE
)
pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[PLAIN_TUPLE] = tuple  # registering took the name over


def exportable(capsules: Capsules) -> Capsules:
    return _Exported(capsules) if torch.compiler.is_exporting() else capsules  # type: ignore[return-value]
