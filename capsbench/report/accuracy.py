"""A study's tables of accuracy, and of how it depends on a setting, the decoder and the viewpoint."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from capsbench.console import listed
from capsbench.records.schema import LEAKED
from capsbench.report.table import BLANK, Entry, Table, by_arm, by_dataset, slug, summary
from capsbench.settings.presets import is_small_network
from capsbench.settings.wording import assignments, qualified, typed
from capsbench.verdicts.arms import Arm, common_conditions, group, without
from capsbench.verdicts.pairing import DECODER
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy


def spread_note(arms: Sequence[Arm]) -> str:
    has_spread = any(arm.done[1:] for arm in arms)
    return "Mean ± sample standard deviation over n seeds." if has_spread else "Each figure is of one run."


def accuracy(arm: Arm) -> Entry:
    entry = summary(arm, "test_accuracy", full=True)
    parts = [entry.text] if arm.rows else []
    if arm.is_uneven:
        parts.append(f"balanced {summary(arm, 'balanced_accuracy').text}")
    for name, count in arm.selected.items() if arm.done else ():
        parts += [] if arm.value_of(name) is None else [f"{name}={typed(arm.value_of(name))} (of {count})"]
    parts += ["tuning failed"] if arm.tuning and arm.tuning.has_failed else []
    return entry._replace(text=", ".join(parts + _marks(arm) + losses(arm)) if arm.runs else "not run")


def losses(arm: Arm) -> list[str]:
    """Such as "1 diverged": every planned run that gave no accuracy."""
    counts = Counter(record.status.replace("running", "unfinished") for record in arm.runs.values())
    counts["missing"] = len(arm.seeds - arm.runs.keys())
    return [f"{count} {state}" for state, count in sorted(counts.items()) if count and state != "done"]


def _marks(arm: Arm) -> list[str]:
    """Such as "1 collapsed": the finished runs that are less than they seem."""
    counts = Counter(mark for record in arm.done for mark in record.warnings)
    marks = [f"{count} {mark}" for mark, count in sorted(counts.items()) if mark != LEAKED]
    copies = max((record.data.test_copies for record in arm.done if record.data), default=0)
    return [*marks, f"{copies:,} test images trained on"] if copies else marks


def accuracy_table(study: JudgedStudy, best: Collection[Arm]) -> Table:
    arms, hole = study.arms, "not run" if study.status == EXPLORATORY else BLANK  # a study lacks only what it planned
    table = by_dataset("accuracy", "Test accuracy (%)", arms, lambda a: accuracy(a)._replace(is_best=a in best), hole)
    table.notes = [f"{spread_note(arms)} {protocol_note(arms)}"]
    table.notes += filter(None, dict.fromkeys(arm.settings.extension("dataset").declared("note", "") for arm in arms))
    return table


def protocol_note(arms: Sequence[Arm]) -> str:
    rates, notes = {arm.settings.lr for arm in arms}, []
    if arms[0].is_searched:
        notes.append("Each was tuned in the same way, on validation images alone.")
        notes += _proxy_notes(arms)
    notes += [f"{n} was chosen for each data set and router, by validation accuracy alone." for n in arms[0].selected]
    if len(rates) == 1 and not arms[0].tuning:
        notes.append(f"All routers shared one learning rate, {typed(*rates)}.")
    if any(is_small_network(arm.settings) for arm in arms):
        notes.append("These are small-network results, not the standard protocol.")
    if any(arm.conditions.keys() & {"epochs", "max_steps"} for arm in arms):
        notes.append("Runs that name their epochs or steps do not have their preset's length.")
    return " ".join(notes)


def _proxy_notes(arms: Sequence[Arm]) -> Iterator[str]:
    """How the searches differ from the runs: first what holds for all of them."""
    proxies = {arm: dict(sorted(arm.tuning.proxy.items())) if arm.tuning else {} for arm in arms}
    shared = {n: value for n, value in proxies[arms[0]].items() if all(p.get(n) == value for p in proxies.values())}
    if shared:
        yield f"All rates come from the search with {assignments(shared)}."
    for proxy, own in group(arms, lambda arm: assignments(without(proxies[arm], *shared))).items():
        datasets = list(dict.fromkeys(arm.dataset for arm in own))
        is_partial = any(arm.dataset in datasets and arm not in own for arm in arms)
        whose = f" for {listed(list(dict.fromkeys(arm.label for arm in own)))}" if is_partial else ""
        if proxy:
            yield f"On {listed(datasets)}, rates{whose} come from the search with {proxy}."


def ablations(arms: Sequence[Arm]) -> dict[tuple[str, ...], list[Arm]]:
    """For each setting that is varied, the arms that have a rival differing only in it, in the order of its values."""
    names = dict.fromkeys(name for arm in arms for name in without(arm.conditions, "chosen") | arm.own_options)
    found = {}
    for axis in dict.fromkeys(DECODER if name in DECODER else (name,) for name in names):
        rivals = group((arm for arm in arms if arm.runs), lambda arm, axis=axis: arm.key_without(*axis))  # type: ignore[misc]
        varied = [sorted(own, key=lambda arm: [arm.rank(name) for name in axis]) for own in rivals.values() if own[1:]]
        found[axis] = [arm for own in varied for arm in own]
    return {axis: varied for axis, varied in found.items() if varied}


def label_without(arm: Arm, axis: Collection[str], among: Collection[Arm]) -> str:
    shared = common_conditions([other for other in among if other.dataset == arm.dataset])
    return qualified(arm.name or arm.settings.method, without(arm.own_options | arm.conditions, *axis, *shared))


def ablation_table(axis: tuple[str, ...], arms: Sequence[Arm]) -> Table:
    """A column for each value."""
    values = dict.fromkeys(value_label(arm, axis) for arm in sorted(arms, key=lambda arm: [arm.rank(n) for n in axis]))
    rows = []
    for first, *others in group(arms, lambda arm: arm.key_without(*axis)).values():
        entries = {value_label(arm, axis): accuracy(arm) for arm in (first, *others)}
        labels = Entry(first.column), Entry(label_without(first, axis, arms))
        rows.append([*labels, *(entries.get(value, Entry(BLANK)) for value in values)])
    name = {"recon_weight": "decoder", "iterations": "iterations"}.get(axis[-1], f"ablation-{slug(axis[-1])}")
    return Table(
        name, f"Test accuracy (%) by {axis[-1]}", ["Data set", "Router", *values], rows, 2, [spread_note(arms)]
    )


def value_label(arm: Arm, axis: tuple[str, ...]) -> str:
    value = typed(arm.value_of(axis[-1]))
    return f"{value} unmasked" if axis == DECODER and arm.settings.decoder == "unmasked" else value


def reconstruction_table(arms: Sequence[Arm]) -> Table:
    error = partial(summary, column="reconstruction_mse", scale=1, digits=4, full=True)
    decoding = [arm for arm in arms if arm.done and arm.settings.has_decoder]
    table = by_arm("reconstruction", "Reconstruction error", decoding, {"Error": error})
    return replace(table, notes=["Mean squared error for each test pixel in [0, 1], decoded from the predicted class."])


def affine_table(arms: Sequence[Arm]) -> Table:
    def at_match(arm: Arm) -> Entry:
        entry = summary(arm, "matched_accuracy", full=True)
        never = len(arm.done) - (entry.n or 0)
        text = "never reached" if not entry.n else f"{entry.text}, {never} never" if never else entry.text
        return entry._replace(text=text)

    columns = {
        "Familiar, at the end": lambda arm: summary(arm, "familiar_accuracy", full=True),
        "Affine, at the end": accuracy,
    }
    shown = [arm for arm in arms if arm.done and arm.done[0].matched]
    marks = " or ".join(sorted({f"{r.matched.mark:.1%}" for arm in shown for r in arm.done if r.matched}))
    columns[f"Affine, at {marks}"] = at_match
    table = by_arm("affine", "Affine robustness (%)", shown, columns)
    table.notes = [
        "Trained on familiar views alone. The last column is taken at the first epoch where familiar validation "
        f"accuracy reached {marks}, the data set's mark."
    ]
    return table
