"""Whether routing helps: a contest for each data set and network, chosen by its design and never by its result."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from capsbench.extensions.finding import TIMM
from capsbench.settings.names import BASELINE
from capsbench.settings.wording import qualified
from capsbench.verdicts.arms import PRESET_ORDER, Arm, dataset_order, group, without
from capsbench.verdicts.boards import kind_of
from capsbench.verdicts.comparisons import Comparison, Standing
from capsbench.verdicts.statistics import BETTER
from capsbench.verdicts.studies import JudgedStudy

NETWORKS = {"standard": "the full-size network", "small": "the small network"}  # by preset
ARCHITECTURE = ("model", "backbone", "channels", "types", "capsule_layers", "backbone_lr")


class Contest(NamedTuple):
    """Routers and controls against no routing, all under the same settings."""

    study: JudgedStudy
    standing: Standing
    routers: list[Comparison]  # by their means, but those that are shown to be better first
    controls: list[Comparison]  # by their means

    @property
    def best(self) -> Comparison:
        return self.routers[0]

    @property
    def baseline(self) -> Arm:
        return self.best.control

    @property
    def helps(self) -> bool:
        return self.best.word == BETTER

    @property
    def level(self) -> list[Arm]:
        """The routers that the best is not shown to beat."""
        beaten = [pair.control for pair in self.standing.pairs if pair.arm is self.best.arm and pair.word == BETTER]
        return [own.arm for own in self.routers[1:] if own.arm not in beaten]

    @property
    def kind(self) -> str:
        return kind_of(self.baseline)

    @property
    def network(self) -> str:
        changes = without(self.baseline.conditions, self.baseline.settings.is_pretrained and "backbone")
        return qualified(_place(self)[0], {name: changes.get(name) for name in ARCHITECTURE})

    @property
    def fairness(self) -> tuple[bool, ...]:
        arm = self.baseline
        return arm.settings.read_out == "learned", bool(arm.tuning), self.study.status == "planned"


def contests(studies: Sequence[JudgedStudy]) -> list[Contest]:
    """Of each kind of data, only the fairest. Then the whole one, the plainest, and that with the most routers."""

    def merit(own: Contest) -> tuple[int, ...]:
        changes = len(own.baseline.conditions) + len(own.baseline.own_options)
        return not own.standing.unranked, -changes, len(own.routers), own.best.seeds

    found = []
    for alike in group((own for study in studies for own in _contests(study)), lambda own: own.kind).values():
        fairest = max(own.fairness for own in alike)
        rivals = group((own for own in alike if own.fairness == fairest), _place)
        found += [max(own, key=merit) for own in rivals.values()]
    return sorted(found, key=_order)


def _contests(study: JudgedStudy) -> Iterator[Contest]:
    judged = (
        c for c in study.comparisons if c.verdict and c.control.settings.method == BASELINE != c.arm.settings.method
    )
    for baseline, own in group(judged, lambda comparison: comparison.control).items():
        standing = next(standing for standing in study.standings if baseline in standing.ranked)
        own = sorted((c for c in own if c.arm in standing.ranked), key=lambda c: -fmean(c.arm.scores.values()))
        if routers := sorted((c for c in own if not c.arm.is_control), key=lambda c: c.word != BETTER):
            yield Contest(study, standing, routers, [c for c in own if c.arm.is_control])


def _place(contest: Contest) -> tuple[str, str, str]:
    """Contests in one place differ in no more than an ablation does."""
    settings = contest.baseline.settings
    name = NETWORKS.get(settings.preset, f"the preset {settings.preset}")
    name = settings.backbone.removeprefix(TIMM) if settings.is_pretrained else name
    return name if settings.input == "images" else "a routed layer", settings.backbone, contest.baseline.dataset


def _order(contest: Contest) -> tuple[object, ...]:
    settings = contest.baseline.settings
    preset = PRESET_ORDER.index(settings.preset) if settings.input == "images" else len(PRESET_ORDER)
    return settings.is_pretrained, preset, contest.network, dataset_order(contest.baseline.dataset)
