"""`parts`, with two fifths of the real parts replaced by clutter."""

from capsbench.variants.datasets.parts import Parts


class MuchClutter(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"clutter": 0.4}
    column = 25
