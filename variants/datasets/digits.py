"""scikit-learn's 1,797 handwritten digits of 8 px, enlarged to 20 px and centred on 24. They need no download."""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

from capsbench import Dataset, DataSource, Split
from capsbench.data.dataset import hold_out_test

LEVEL = 15.9371  # just under 255 / 16, so that no pixel lands on a half and rounds differently elsewhere


class Digits(DataSource):
    image = (1, 24)
    column = 7

    def load(self, data_dir: Path) -> Dataset:
        digits = load_digits()
        large = F.interpolate(torch.from_numpy(digits.images)[:, None], size=20, mode="bilinear")
        images = (F.pad(large, (2, 2, 2, 2)) * LEVEL).round().byte().permute(0, 2, 3, 1)
        return Dataset(tuple("0123456789"), *hold_out_test(Split(images, torch.tensor(digits.target).long())))
