"""The control with no capsules: max-pooling and dropout, sized to match the CapsNet without its decoder."""

import math

from torch import Tensor, nn

from capsbench import Capsules, Network
from capsbench.model.backbone import stem_stride
from capsbench.model.layers import channels_last
from capsbench.model.networks import Task, count_parameters, seeded
from capsbench.settings.definition import Settings


class CNN(Network):
    takes = ("channels", "types", "stride")
    stride = 1  # of a pooling, before all else

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        (colours, height, width), channels = task.image, settings.channels
        self.tuned, self.stride = settings.path == "tuned", stem_stride(settings, (height, width))
        with seeded(settings, "cnn"):
            self.features = nn.Sequential()
            for inputs, outputs in ((colours, channels // 2), (channels // 2, channels), (channels, 2 * channels)):
                self.features += nn.Sequential(
                    nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)
                )
            flat = 2 * channels * math.ceil(height // self.stride / 8) * math.ceil(width // self.stride / 8)
            spare = capsnet_parameters(settings, task) - count_parameters(self)
            hidden = max(task.classes, spare // (flat + task.classes))
            self.head = nn.Sequential(
                nn.Flatten(), nn.Linear(flat, hidden), nn.ReLU(), nn.Dropout(0.5), nn.Linear(hidden, task.classes)
            )

    def forward(self, images: Tensor) -> Capsules:
        x = self.standardise(images)
        x = nn.functional.avg_pool2d(x, self.stride) if self.stride > 1 else x
        presence = self.head(self.features(channels_last(x) if self.tuned and x.is_cuda else x)).float().softmax(dim=1)
        return Capsules(presence[..., None], presence)


def capsnet_parameters(settings: Settings, task: Task) -> int:
    """Two 9x9 convolutions, and an 8x16 matrix for each child and class."""
    colours, *sides = task.image
    positions = math.prod(max(1, ((side - 9) // stem_stride(settings, sides) - 6) // 2) for side in sides)
    return 81 * settings.channels * (colours + 8 * settings.types) + positions * settings.types * task.classes * 8 * 16
