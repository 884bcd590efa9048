"""`parts`, trained on two objects and tested on four."""

from capsbench.variants.datasets.parts import Parts


class MoreObjects(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"objects": 2}
    tested_on = {"objects": 4}
    column = 28
