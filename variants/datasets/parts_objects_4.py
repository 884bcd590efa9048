"""`parts`, with four objects."""

from capsbench.variants.datasets.parts import Parts


class FourObjects(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"objects": 4}
    column = 22
