"""`parts`, with four objects."""

from capsbench.variants.datasets.parts import Parts


class FourObjects(Parts):
    input = "capsules"
    difficulty = {"objects": 4}
    column = 22
