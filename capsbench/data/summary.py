"""What was loaded, in a few lines, so that a misreading is seen before it is trained on."""

from capsbench.console import counted
from capsbench.data.roles import TEST, TRAIN, VALIDATION
from capsbench.data.splits import Splits

MOST_NAMED = 12


def summary(name: str, splits: Splits) -> list[str]:
    dataset, origin = splits.dataset, splits.dataset.origin
    counts = splits.train.labels.flatten().bincount(minlength=len(dataset.classes)).tolist()
    classes = [f"{label} ({count:,})" for label, count in zip(dataset.classes[:MOST_NAMED], counts, strict=False)]
    if len(counts) > MOST_NAMED:
        classes.append(f"and {len(counts) - MOST_NAMED:,} more")
    trained_on, tested_on = (origin.splits.get(role, f"its {role} set") for role in (TRAIN, TEST))
    validated_on = origin.splits.get(VALIDATION, f"a fixed tenth of {trained_on}")
    tests = min(splits.test_images, splits.test_limit or splits.test_images)
    noun, content = ("scenes", _capsules(splits)) if splits.train.is_capsules else ("images", _images(splits))
    rows = {
        "classes": f"{len(counts):,}, with training {noun}: {', '.join(classes)}",
        TRAIN: f"{len(splits.train.labels):,} from {trained_on}",
        VALIDATION: f"{splits.validation_images:,} from {validated_on}" if splits.validation_images else "none",
        TEST: f"{tests:,}{f' of {splits.test_images:,}' if tests < splits.test_images else ''} from {tested_on}",
        **content,
    }
    if origin.group:
        rows["groups"] = f"the {noun} of one {origin.group} stay in one split"
    if origin.untrained:
        rows["left out"] = f"{origin.untrained:,} training {noun}, which are copies of test {noun}"
    if origin.copies:
        rows["copies"] = f"{origin.copies:,} of {len(dataset.test.labels):,} test {noun} are copies of training {noun}"
    return [f"Data: {name}", *(f"  {label:11}{text}" for label, text in rows.items())]


def _images(splits: Splits) -> dict[str, str]:
    images, origin = splits.dataset.train.images, splits.dataset.origin
    _, height, width, colours = images.shape
    facts = [f"{height}x{width} px", counted(colours, "channel")]
    facts += [f"resized from {origin.sizes}"] if origin.sizes not in ("", f"{height}x{width}") else []
    facts += ["seen as {}x{}".format(*splits.size)] if splits.size != (height, width) else []
    least, most = (int(value) for value in images.aminmax())
    pixels = "{:g} to {:g}, scaled to 0 to 1".format(*origin.scale) if origin.scale else f"{least} to {most} of 255"
    return {"images": ", ".join(facts), "pixels": pixels}


def _capsules(splits: Splits) -> dict[str, str]:
    images, labels = splits.train
    each = f"{counted(images.shape[1], 'capsule')} of {counted(images.shape[2], 'number')}"
    return {
        "scenes": f"{each}, and {counted(labels[0].numel(), 'label')}",
        "wholes": "known" if splits.dataset.truth else "not given",
    }
