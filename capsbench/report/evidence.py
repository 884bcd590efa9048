"""The tables of what routing does, and of what rearranged parts do to a prediction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from statistics import fmean

from capsbench.probes.results import AMONG, Assignment, Evidence, LayerEvidence
from capsbench.report.accuracy import accuracy
from capsbench.report.table import BLANK, Entry, Table, by_arm, mean_of, summary
from capsbench.verdicts.arms import Arm, group


def routing_table(arms: Sequence[Arm]) -> Table:
    columns = {
        "Entropy by pass": _if_seen(partial(_by_pass, "evidence/coupling_entropy")),
        "Variation by pass": _if_seen(partial(_by_pass, "evidence/coupling_variation")),
        "Dead (%)": _mean("dead_capsules"),
        "Accuracy (%)": _mean("accuracy"),
        "Forced uniform (%)": _if_seen(_mean("uniform_accuracy")),
    }
    capsules = [arm for arm in arms if evidence_of(arm) and arm.settings.has_router]
    table = by_arm("routing", "What routing does", capsules, columns)
    table.notes = [
        "Means over seeds, on a fixed subset of at most 500 test images (familiar ones on the affine sets). Entropy: "
        "of a child's couplings, where 1 is uniform. Variation: a coupling's standard deviation between images, as a "
        "multiple of the uniform coupling. Dead: primary capsules never longer than 0.01. A learned prior "
        "that is the same for all images is not counted, and stays when the couplings are forced uniform."
    ]
    if not all(map(_was_seen, capsules)):
        table.notes.append(
            "Not measured: the router weighs the votes itself, or by negative numbers; or it may, and its runs are "
            "from a release that did not look. Couplings are seen if they go to votes.weighted."
        )
    return table


def assignment_table(arms: Sequence[Arm]) -> Table:
    """For the arms of one study. Each data set has its oracle above the routers, and chance below."""

    def mark(own: Sequence[Arm], name: str) -> Entry:
        shares = [100 * share for found in assignments(own, owners) if (share := getattr(found, name)) is not None]
        return Entry(f"{fmean(shares):.1f}", fmean(shares)) if shares else Entry(BLANK)

    rows, owners = [], is_among_owners(arms)
    column = "assignment_by_pass" if owners else "assignment_among_all_by_pass"
    scored = [arm for arm in arms if any(found.assignment for found in evidence_of(arm))]
    for dataset, own in group(scored, lambda arm: arm.column).items():
        oracle = [Entry("oracle"), mark(own, "oracle_accuracy"), mark(own, "oracle")]
        guesses = {"guess from the true classes": "from_classes", "chance": "chance"}
        above = [oracle] if oracle[1].text != BLANK else []
        routers = [[Entry(arm.label), accuracy(arm), _by_pass(column, arm, 100, 1)] for arm in own]
        below = [[Entry(label), Entry(BLANK), mark(own, name)] for label, name in guesses.items()]
        rows += [[Entry(dataset), *row] for row in (*above, *routers, *below)]
    note = (
        "Accuracy: all of a scene's classes are found. Assigned: the share of real parts whose largest coupling, "
        f"{AMONG[owners]}, is to their true whole. Only kinds that several classes own count. On photographs, a part "
        "is a patch that mostly shows one object, and any class may own it. Chance is the best guess from a part's "
        "kind alone. The row above it guesses among the classes that are in the scene and own that kind, without any "
        "pose. All are means over the seeds."
    )
    columns = ["Data set", "Router", "Accuracy (%)", "Assigned (%), by pass"]
    return Table("assignment", "Parts assigned to wholes", columns, rows, 2, [note])


def is_among_owners(arms: Sequence[Arm]) -> bool:
    """Older scores, among all classes, are shown only where there is no newer one."""
    return bool(assignments(arms, among_owners=True))


def assignments(arms: Sequence[Arm], among_owners: bool) -> list[Assignment]:
    """One for each seed that any of the arms has on those terms. Seeds may differ in their worlds."""
    found = ((r.settings.seed, r.evidence.assignment) for arm in arms for r in arm.done if r.evidence)
    return list({seed: own for seed, own in found if own and own.among_owners == among_owners}.values())


def layers_table(arms: Sequence[Arm]) -> Table:
    """A row for each routed layer of a stack."""

    def mean(read: Callable[[LayerEvidence], float | None], scale: float, digits: int, arm: Arm) -> Entry:
        found = {r.settings.seed: read(r.evidence.layers[layers[arm]]) for r in arm.done if r.evidence}
        return mean_of(arm, found, scale, digits)

    stacks = [arm for arm in arms if arm.settings.capsule_layers > 1 and arm.done]
    layers = {replace(arm): number for arm in stacks for number in range(len(evidence_of(arm)[0].layers))}
    shares = {"Dead (%)": "dead", "Saturated (%)": "saturated", "Forced uniform (%)": "accuracy"}
    columns: dict[str, Callable[[Arm], Entry]] = {
        "Layer": lambda arm: Entry(str(layers[arm] + 1)),
        "Entropy": partial(mean, lambda layer: layer.entropy[-1] if layer.entropy else None, 1, 3),
        **{column: partial(mean, attrgetter(name), 100, 1) for column, name in shares.items()},
    }
    table = by_arm("layers", "Each routed layer", list(layers), columns)
    note = (
        "Entropy: at the last pass. Dead and saturated: the layer's capsules whose presence is never above 0.01, or "
        "never below 0.9. Forced uniform: accuracy when that layer alone does not route."
    )
    return replace(table, labels=table.labels + 1, notes=[note])


def shuffle_table(arms: Sequence[Arm]) -> Table:
    columns = {
        "Presence": _mean("presence", scale=1, digits=2),
        "Shuffled presence": _mean("shuffled_presence", scale=1, digits=2),
        "Accuracy (%)": _mean("accuracy"),
        "Shuffled accuracy (%)": _mean("shuffled_accuracy"),
    }
    table = by_arm(
        "shuffled", "Parts rearranged", [arm for arm in arms if arm.values("evidence/shuffled_accuracy")], columns
    )
    table.notes = [
        "Each image of the same subset is cut into 4 × 4 patches, and these are shuffled. Presence is the true "
        "class's. A network that checks how parts are arranged should lose both."
    ]
    return table


def evidence_of(arm: Arm) -> list[Evidence]:
    return [record.evidence for record in arm.done if record.evidence]


def _was_seen(arm: Arm) -> bool:
    return all(arm.values("evidence/couplings_seen").values())


def _if_seen(entry: Callable[[Arm], Entry]) -> Callable[[Arm], Entry]:
    return lambda arm: entry(arm) if _was_seen(arm) else Entry("not measured", arm=arm)


def _mean(name: str, scale: float = 100, digits: int = 1) -> Callable[[Arm], Entry]:
    return partial(summary, column=f"evidence/{name}", scale=scale, digits=digits)


def _by_pass(column: str, arm: Arm, scale: float = 1, digits: int = 3) -> Entry:
    means = [scale * fmean(values) for values in zip(*arm.values(column).values(), strict=False)]
    return Entry(", ".join(f"{mean:.{digits}f}" for mean in means), means[-1], arm=arm) if means else Entry(BLANK)
