"""`parts`, with four times as many kinds of part."""

from capsbench.variants.datasets.parts import Parts


class MoreChildren(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"children": 96}
    column = 30
