"""`parts`, with eight times as many kinds of part."""

from capsbench.variants.datasets.parts import Parts


class ManyChildren(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"children": 192}
    column = 31
