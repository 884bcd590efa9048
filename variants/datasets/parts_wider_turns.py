"""`parts`, trained on objects turned by up to 45 degrees, and tested on any turn."""

from capsbench.variants.datasets.parts import Parts


class WiderTurns(Parts):
    input = "capsules"
    defaults = {"redraw": True}
    difficulty = {"turns": 0.25}
    tested_on = {"turns": 1}
    column = 29
