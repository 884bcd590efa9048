"""What probes find. The run's record holds the evidence, and other results lie beside it. Free of torch."""

from pathlib import Path

from capsbench.extensions.fingerprint import fingerprint
from capsbench.extensions.shipped import PROBE_FILES, PROBE_VERSIONS
from capsbench.training.progress import Fraction, Stored

UNIFORM_LEVEL, LEVELS_A_DOUBLING = 128, 32  # a stored coupling is a byte: its logarithm, over the uniform one's
COLOUR_REACH = 4  # every picture of couplings has its full colour at this multiple of uniform, and at its inverse
AMONG = {True: "among possible owners", False: "among all classes"}  # by `Assignment.among_owners`

Measures = dict[str, float | list[float] | None]


def probe_version() -> str:
    sources = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in PROBE_FILES)
    code = fingerprint("\n".join(sources))[:16]
    return PROBE_VERSIONS.get(code, code[:6])


class Point(Stored):
    strength: float
    measures: Measures

    @property
    def accuracy(self) -> float | None:
        value = self.measures.get("accuracy")
        return value if isinstance(value, float) else None


class LayerEvidence(Stored):
    """Of one routed layer. The first three are None if its router hides its couplings."""

    entropy: list[float] | None  # at each pass
    variation: list[float] | None
    accuracy: Fraction | None  # with this layer's couplings forced uniform
    dead_children: Fraction
    dead: Fraction  # of its parents
    saturated: Fraction


class Assignment(Stored):
    """Of the test scenes' real children whose kind belongs to several classes: the share sent to their true whole."""

    among_owners: bool = False  # the choice is among the classes that own its kind. In older records it is among all.
    by_pass: list[Fraction] | None  # by its largest coupling. None without a router, or if that hides its couplings.
    chance: Fraction  # by the best guess from a child's kind alone
    from_classes: Fraction  # by a guess among the classes that are there, and that own its kind
    oracle: Fraction | None = None
    oracle_accuracy: Fraction | None = None

    @property
    def name(self) -> str:
        """Of its column or metric, which scores on other terms do not share."""
        return "assignment" if self.among_owners else "assignment_among_all"


class RoutedExample(Stored):
    """One input, and where the last router sent its children."""

    picture: str | None  # a PNG file in base64, for an image
    places: list[tuple[float, float]] | None  # for capsules: the last two numbers of each
    labels: list[int]
    wholes: list[int] | None
    predicted: list[int]
    classes: list[int]  # whose couplings are kept
    shape: tuple[int, int, int, int]  # passes, classes, height and width
    levels: str  # bytes of that shape, in base64


class Evidence(Stored):
    images: int
    accuracy: Fraction
    presence: float
    shuffled_accuracy: Fraction | None = None  # this and the next two are for images only
    shuffled_presence: float | None = None
    rotation_accuracy: dict[int, Fraction] = {}
    coupling_entropy: list[float] = []
    coupling_variation: list[float] = []
    dead_capsules: Fraction | None = None
    uniform_accuracy: Fraction | None = None
    couplings_seen: bool | None = None  # False if the router hides them, and None without a router
    layers: list[LayerEvidence] = []
    assignment: Assignment | None = None
