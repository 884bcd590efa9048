"""`parts`, with two objects in place of three."""

from capsbench.variants.datasets.parts import Parts


class TwoObjects(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"objects": 2}
    column = 21
