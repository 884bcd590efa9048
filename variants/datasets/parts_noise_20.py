"""`parts`, with four times the noise."""

from capsbench.variants.datasets.parts import Parts


class MuchNoise(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"noise": 0.2}
    column = 27
