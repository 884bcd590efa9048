"""`parts`, with sixteen times as many kinds of part."""

from capsbench.variants.datasets.parts import Parts


class MostChildren(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"children": 384}
    column = 32
