"""torchvision's data sets by name, such as `torchvision:KMNIST` or `torchvision:EMNIST:letters`."""

import inspect
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any

from PIL import Image

from capsbench.errors import UserError, describe, unknown

SPLITS = ("train", "val", "valid", "test")


def torchvision_splits(reference: str, data_dir: Path) -> dict[str, Any]:
    """torchvision downloads what the data folder lacks."""
    from torchvision import datasets

    name, _, variant = reference.partition(":")[2].partition(":")
    kinds = {key.lower(): kind for key, kind in vars(datasets).items() if key[0].isupper() and key in datasets.__all__}
    if (kind := kinds.get(name.lower().replace("-", ""))) is None:
        raise unknown("data set of torchvision", name, [kind.__name__ for kind in kinds.values()])
    takes = {own for base in kind.__mro__ for own in inspect.signature(base.__init__).parameters}
    shared: dict[str, Any] = {"root": str(data_dir)} | ({"download": True} if "download" in takes else {})
    shared |= {"split": variant} if variant else {}
    if kind is datasets.EMNIST:  # its files hold the images transposed, and torchvision leaves them so
        shared["transform"] = methodcaller("transpose", Image.Transpose.TRANSPOSE)
    try:
        if "train" in takes:
            return {split: kind(**shared, train=split == "train") for split in ("train", "test")}
        if "split" not in takes or variant:
            return {"train": kind(**shared)}
        found = {"train": kind(**shared, split="train")}
        for split in SPLITS[1:]:
            with suppress(ValueError):  # it has no split of that name
                found[split] = kind(**shared, split=split)
        return found
    except Exception as error:
        raise UserError(f"torchvision cannot give {kind.__name__} in {data_dir}: {describe(error)}") from error
