"""`parts`, with five objects."""

from capsbench.variants.datasets.parts import Parts


class FiveObjects(Parts):
    input = "capsules"
    difficulty = {"objects": 5}
    column = 23
