"""`parts`, with twice the noise."""

from capsbench.variants.datasets.parts import Parts


class SomeNoise(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"noise": 0.1}
    column = 26
