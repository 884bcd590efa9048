"""Reading classes and splits from the names of folders. A layout that can be read in two ways is refused."""

from collections.abc import Collection, Sequence
from pathlib import Path

from capsbench.console import counted, say
from capsbench.data.cells import Cells
from capsbench.data.roles import TEST, TRAIN, UNLABELLED, VALIDATION, role_of
from capsbench.data.tree import Listing, Tree, composed
from capsbench.errors import UserError

ADVICE = "Name the splits train, val and test, with a folder for each class in them; or list the labels in a CSV file."


def by_folders(whole: Tree) -> dict[str, Listing]:
    root = whole.unwrapped()
    named = [folder for folder in root.branches if role_of(folder.name)]
    if any(role_of(folder.name) == TRAIN and folder.branches for folder in named):
        return _splits_first(root, whole.path)
    if len(root.branches) > 1 and all(_is_split_itself(folder) for folder in root.branches):
        return _classes_first(root)
    inner = {tuple(branch.name for branch in folder.unwrapped().branches) for folder in root.branches}
    if len(root.branches) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1:
        raise _two_ways(root, root.branches, f"classes, or splits of the classes {', '.join(names[:3])}")
    splits = [folder for folder in named if len(folder.unwrapped().branches) > 1]
    if splits or (named and named == root.branches):
        raise _two_ways(root, splits or named, "classes, or splits")
    return {TRAIN: Listing(f"{root.name}/", _classes(root))}


def labelled_splits(whole: Tree, classes: Collection[str], taken: Collection[str]) -> dict[str, Listing]:
    """Splits with class folders, beside those that tables label. `classes` are the tables'."""
    found = {}
    for folder in whole.unwrapped().branches:
        role, inner = role_of(folder.name), folder.unwrapped()
        if role in {TRAIN, VALIDATION, TEST} - {*taken} and {branch.name for branch in inner.branches} & {*classes}:
            found[str(role)] = Listing(f"{inner.path.relative_to(whole.path)}/", _classes(inner))
    return found


def _splits_first(root: Tree, top: Path) -> dict[str, Listing]:
    trains = [folder for folder in root.branches if role_of(folder.name) == TRAIN and folder.branches]
    classes = {folder.name for folder in trains[0].unwrapped().folders}
    found: dict[str, list[Tree]] = {TRAIN: trains}
    unused, annotated = [], {}
    for folder in (folder for folder in root.branches if folder not in trains):
        role = role_of(folder.name)
        inner = [branch.name for branch in folder.unwrapped().branches]
        if role in (VALIDATION, TEST) and (len(inner) > 1 or classes & set(inner)):
            found.setdefault(role, []).append(folder)
        elif role in (VALIDATION, TEST) and (listing := _annotated(folder, classes, top)):
            annotated[str(role)] = listing
        else:
            unused.append(folder)
    if len(found) + len(annotated) == 1 and (others := [folder for folder in unused if not role_of(folder.name)]):
        raise _two_ways(root, [trains[0], *others], "classes, or splits")
    for role, folders in found.items():
        if len(folders) > 1:
            raise _two_ways(root, folders, f"each the {role} images")
    for folder in unused:
        is_split = role_of(folder.name) in (VALIDATION, TEST, UNLABELLED)
        say(f"{folder.name}/ is not used: {'its images have no class folders' if is_split else 'it names no split'}.")
    splits = {role: found[role][0].unwrapped() for role in (TRAIN, VALIDATION, TEST) if role in found}
    listings = annotated | {
        role: Listing(f"{own.path.relative_to(top)}/", _classes(own)) for role, own in splits.items()
    }
    return {role: listings[role] for role in (TRAIN, VALIDATION, TEST) if role in listings}


def _annotated(split: Tree, classes: Collection[str], top: Path) -> Listing | None:
    """A text file in it may name each image beside its class, as Tiny ImageNet's does."""
    images = {composed(file.name): file for file in split.all_images()}
    for table in (file for file in split.all_others() if file.suffix.lower() == ".txt"):
        rows = [row if len(row) > 1 else row[0].split() for row in Cells(table).rows]
        labels = {images[name]: own[0] for name, *own in rows if name in images and own}
        if len(labels) == len(images) and {*labels.values()} & {*classes}:
            return Listing(table.relative_to(top).as_posix(), [(labels[file], file) for file in images.values()])
    return None


def _is_split_itself(folder: Tree) -> bool:
    roles = [role_of(branch.name) for branch in folder.branches]
    return TRAIN in roles and None not in roles


def _classes_first(root: Tree) -> dict[str, Listing]:
    if any(len(split.unwrapped().branches) > 1 for folder in root.branches for split in folder.branches):
        raise _two_ways(root, root.branches, "classes, or data sets of their own")
    listings = {}
    for role in (TRAIN, VALIDATION, TEST):
        splits = [(own, split) for own in root.branches for split in own.branches if role_of(split.name) == role]
        if splits:
            files = [(folder.name, file) for folder, split in splits for file in split.all_images()]
            listings[role] = Listing(f"CLASS/{splits[0][1].name}/", files)
    return listings


def _classes(tree: Tree) -> list[tuple[str, Path]]:
    if not tree.folders:
        is_idx = any("ubyte" in file.name for file in tree.all_others())
        advice = "For MNIST's files, give --dataset mnist --data-dir with this folder." if is_idx else ""
        raise UserError(
            f"{tree.path} has no class folders. "
            + (advice or "Put each class's images in a folder of its own, or list their labels in a CSV file there.")
        )
    if empty := [folder for folder in tree.folders if folder not in tree.branches]:
        raise UserError(f"The class folder {empty[0].path} holds no images.")
    if others := tree.images + [file for folder in tree.folders for file in folder.all_others()]:
        say(f"Left out {counted(len(others), 'file')} of no image type or no class, such as {others[0]}.")
    return [(folder.name, file) for folder in tree.folders for file in folder.all_images()]


def _two_ways(root: Tree, folders: Sequence[Tree], readings: str) -> UserError:
    names = ", ".join(f"{folder.name}/" for folder in folders[:4])
    return UserError(f"{root.path} can be read in two ways: {names} may be {readings}. {ADVICE}")
