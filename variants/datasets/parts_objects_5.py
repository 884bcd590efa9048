"""`parts`, with five objects."""

from capsbench.variants.datasets.parts import Parts


class FiveObjects(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"objects": 5}
    column = 23
