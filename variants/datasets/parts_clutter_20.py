"""`parts`, with a fifth of the real parts replaced by clutter."""

from capsbench.variants.datasets.parts import Parts


class SomeClutter(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"clutter": 0.2}
    column = 24
