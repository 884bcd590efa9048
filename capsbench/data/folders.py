"""A user's data set as image files, labelled by their folders or by a table."""

import math
from pathlib import Path

import numpy as np
import torch

from capsbench.console import counted, say
from capsbench.data.arrays import CHANNELS, from_arrays
from capsbench.data.assembly import Labelled, divide
from capsbench.data.dataset import Dataset
from capsbench.data.images import DEFAULT_SIDE, Stack, read_bands
from capsbench.data.layouts import by_folders
from capsbench.data.pixel_tables import pixel_table, pixel_tables
from capsbench.data.roles import BY_DEFAULT, TRAIN, UNGROUP, Reading
from capsbench.data.tables import by_tables, tables_in
from capsbench.data.tree import Listing, Tree
from capsbench.errors import UserError
from capsbench.limits import require_memory


def load_folder(path: Path, side: int | None, reading: Reading = BY_DEFAULT) -> Dataset:
    """`path` is a folder, or a table in one."""
    if not path.is_dir() and (arrays := pixel_table(path, reading)):
        return from_arrays(arrays, path, side, reading)
    tree, masks = Tree.read(path if path.is_dir() else path.parent).without_masks()
    if path.is_dir() and not tree.all_images() and (arrays := pixel_tables(tables_in(tree), reading)):
        return from_arrays(arrays, path, side, reading)
    if masks:
        say(f"Left out {counted(len(masks), 'mask')}, such as {masks[0]}.")
    listings, group = by_tables(tree, None if path.is_dir() else path, reading)
    listings = listings or _by_folders(tree)
    if group and not all(listing.groups for listing in listings.values()):
        raise UserError(
            f"To keep each {group} on one side, all the images of {path} need a table with that column. {UNGROUP}"
        )
    if read_bands(listings[TRAIN].files[0][1]) is not None:
        return from_arrays(_bands(listings, group), path, side, reading._replace(group=group))
    return _read(listings, path, side or DEFAULT_SIDE, reading._replace(group=group))


def _by_folders(tree: Tree) -> dict[str, Listing]:
    """If they give no classes either, a table that was passed over is the likelier fault."""
    try:
        listings = by_folders(tree)
        if len({label for label, _ in listings[TRAIN].files}) > 1 or not tables_in(tree):
            return listings
    except UserError:
        if not tables_in(tree) or len(tree.unwrapped().branches) > 1:
            raise
    raise UserError(f"{tables_in(tree)[0]} cannot be used: it needs a column that names the images, and one of labels.")


def _bands(listings: dict[str, Listing], group: str | None) -> dict[str, np.ndarray]:
    arrays = {CHANNELS: np.array("last")}
    for role, (_, files, groups) in listings.items():
        first = read_bands(files[0][1])
        require_memory(files[0][1].parent, len(files) * getattr(first, "nbytes", 0), "Use fewer images.")
        images = [read_bands(file) for _, file in files]
        for (_, file), own in zip(files, images, strict=True):
            if own is None or own.shape != getattr(first, "shape", ()):
                raise UserError(f"Images of more than four channels must all have one shape, and {file} has another.")
        arrays |= {f"x_{role}": np.array(images), f"y_{role}": np.array([label for label, _ in files])}
        arrays |= {f"{group}_{role}": np.array(groups)} if group else {}
    return arrays


def _read(listings: dict[str, Listing], path: Path, side: int, reading: Reading) -> Dataset:
    files = [file for listing in listings.values() for _, file in listing.files]
    stack = Stack(files, (side, side), path)
    contents = dict(zip(files, stack.contents, strict=True))
    parts = {
        role: Labelled(origin, [label for label, _ in own], [contents[file] for _, file in own], groups)
        for role, (origin, own, groups) in listings.items()
    }
    division = divide(parts, path, reading.group, reading.as_given)
    scale = stack.put_on_one_scale(division.members[TRAIN].tolist())
    sizes = [f"{height}x{width}" for height, width in sorted(stack.own_sizes, key=lambda size: (math.prod(size), size))]
    span = sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
    return division.dataset(torch.from_numpy(stack.grey_if_all_are()), scale, span)
