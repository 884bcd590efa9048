"""What a user asks of a report: another baseline, other names, or only some of the studies and runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from capsbench.console import listed, say
from capsbench.errors import UserError, unknown
from capsbench.extensions.finding import builtin, find
from capsbench.records.results import Results
from capsbench.settings.choices import check_choice
from capsbench.settings.definition import Settings
from capsbench.settings.names import find_dataset

if TYPE_CHECKING:
    from capsbench.verdicts.studies import JudgedStudy


@dataclass(frozen=True)
class View:
    """An empty list means all."""

    baseline: str | None = None  # by default each study's own
    select: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    studies: Sequence[str] = ()
    routers: Sequence[str] = ()
    datasets: Sequence[str] = ()
    presets: Sequence[str] = ()

    def judge(self, results: Results) -> list["JudgedStudy"]:
        from capsbench.verdicts.studies import judge_studies

        baseline, known = self.baseline, [record.settings for record in results.records]
        if baseline and "=" not in baseline:
            baseline, *others = sorted({baseline} & {own.method for own in known} or _methods(baseline, known))
            if others:
                raise UserError(f"--baseline must name one of {', '.join([baseline, *others])}.")
        found = judge_studies(results, baseline, self.select and self.select.replace("-", "_"), self.labels(results))
        if absent := [name for name in self.studies if name not in {study.name for study in found}]:
            raise unknown("study", absent[0], {study.name for study in found})
        found = [study for study in found if not self.studies or study.name in self.studies]
        if unplanned := [study.name for study in found if study.status == "other baseline" and study.comparisons]:
            say(
                f"The baseline {self.baseline} was not planned in {listed(unplanned)}, so its verdicts are exploratory."
            )
        return found

    def filter(self, results: Results) -> Callable[[Settings], bool]:
        known = [record.settings for record in results.records]
        methods = {method for name in self.routers for method in _methods(name, known)}
        datasets = {n if any(own.dataset == n for own in known) else find_dataset(n).name for n in self.datasets}
        presets = {check_choice("preset", name, from_text=True) for name in self.presets}
        planned = {run_id for plan in results.studies if plan.name in self.studies for run_id in plan.ids}

        def holds(settings: Settings) -> bool:
            if planned and settings.is_tuning and settings.run_id not in planned:
                return False
            wanted = (settings.method, methods), (settings.dataset, datasets), (settings.preset, presets)
            return all(value in allowed for value, allowed in wanted if allowed)

        if known and not any(map(holds, known)):
            raise UserError("No run matches --router, --dataset and --preset. `capsbench status` lists the runs.")
        return holds

    def labels(self, results: Results) -> dict[str, str]:
        """By a router's own label. If a name covers several versions of a router, each keeps its hash beside it."""
        known, found = [record.settings for record in results.records], dict[str, str]()
        methods = {settings.method for settings in known}
        for reference, name in self.names.items():
            if not (labels := _methods(reference, known) & methods) or not name.strip():
                raise UserError(f"--name {reference}={name} needs a router that has runs, and a name.")
            found |= {label: f"{name} @{label.rpartition('@')[2]}" if len(labels) > 1 else name for label in labels}
        if len({found.get(label, label) for label in methods}) < len(methods):
            raise UserError("--name gives two routers one name.")
        return found


def reference_to(router: object) -> str | None:
    """A name, a path or a class, as text."""
    return None if router is None else str(getattr(router, "__name__", router))


def _methods(reference: str, known: Sequence[Settings]) -> set[str]:
    """A name as the tables show it; a name for all its versions; or a file as it is now."""
    if named := {settings.method for settings in known if reference in _names(settings)}:
        return named
    found = find("model" if reference in builtin("model") else "router", reference)
    versions = {
        settings.method for settings in known if settings.method_extension.source and found.name in _names(settings)
    }
    if versions and found.label not in versions:
        say(f"{reference} has changed since its runs, so they are shown as {', '.join(sorted(versions))}.")
        return versions
    return {found.label}


def _names(settings: Settings) -> set[str]:
    return {settings.method, settings.method_extension.name}
