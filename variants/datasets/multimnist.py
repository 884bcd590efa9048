"""MultiMNIST (Sabour, Frosst and Hinton 2017): two digits of different classes that overlap on 36 px."""

from dataclasses import replace
from pathlib import Path

from capsbench.variants.datasets.mnist import MNIST

from capsbench import Dataset


class MultiMNIST(MNIST):
    defaults = {"shift": 4}
    presets = {"quick": {"test_limit": 10_000}, "small": {"test_limit": 10_000}}
    image = (1, 36)
    overlapping = 2
    column = 6

    def load(self, data_dir: Path) -> Dataset:
        return replace(super().load(data_dir), canvas=36, objects=self.overlapping)
