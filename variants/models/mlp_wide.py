"""`mlp`, with 512 units a layer whatever the size of `W`: what capacity alone can do."""

from capsbench.variants.models.mlp import MLP

from capsbench.model.networks import Task


class WideMLP(MLP):
    input = "capsules"

    def width(self, task: Task) -> int:
        return 512
