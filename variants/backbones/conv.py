"""One 9x9 convolution with ReLU, under 9x9 primary capsules (Sabour, Frosst and Hinton 2017)."""

from torch import nn

from capsbench import Backbone


class Conv(Backbone, nn.Sequential):
    takes = ("padding", "stride")
    primary_kernel = 9

    def __init__(self, colours: int, channels: int, padding: str = "valid", stride: int = 1) -> None:
        border = 4 if padding == "same" else 0
        super().__init__(nn.Conv2d(colours, channels, max(9, stride), stride, border), nn.ReLU())
        self.primary_padding = border
