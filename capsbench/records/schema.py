"""The run record: all that is known about one run. docs/reference.md describes each field."""

import base64
import math
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, TypeVar

from pydantic import Field, ValidationError
from pydantic_core import from_json

from capsbench.console import counted
from capsbench.errors import UserError
from capsbench.migration import FORMAT_VERSION, migrated
from capsbench.probes.results import Evidence, Point, RoutedExample
from capsbench.settings.definition import DECODER_WIDTHS, POSE_DIM, Option, Settings
from capsbench.settings.wording import title
from capsbench.training.progress import Fraction, Progress, Stored

if TYPE_CHECKING:
    import numpy as np

UNEVEN = 1.5  # the largest class over the smallest
COLLAPSED_SHARE = 0.99  # of the test images, given one class
FAILED_CAPSULES = 0.5  # of a layer's
COLLAPSED, LEAKED = "collapsed", "leaked"


class Document(Stored):
    """A JSON file in a results folder."""

    format_version: int = FORMAT_VERSION


class Metrics(Stored):
    test_accuracy: Fraction
    balanced_accuracy: Fraction | None = None  # the mean over the classes
    commonest_prediction: Fraction | None = None  # the share of the test images that got it
    validation_accuracy: Fraction | None = None
    validation_balanced_accuracy: Fraction | None = None
    validation_commonest_prediction: Fraction | None = None
    familiar_accuracy: Fraction | None = None
    reconstruction_mse: float | None = None
    train_images_per_second: float
    inference_images_per_second: float
    peak_memory_bytes: int | None = None
    parameters: int
    flops: int | None = None  # to classify one image


class Data(Stored):
    image: tuple[int, int, int]  # C, H, W, as the network takes it
    uncropped: tuple[int, int] | None = None
    classes: list[str]
    objects: int = 1
    train_images: int
    test_images: int | None = None
    independent_test_images: int | None = None
    test_counts: list[int] = []  # of each class
    test_copies: int = 0  # test images that are copies of training images
    pixel_scale: tuple[float, float] | None = None  # the values that became 0 and 255, unless they were those
    deep_scale: tuple[float, float] | None = None  # for deep images to predict on, if it has no other
    origins: dict[str, str] = {}  # of the splits

    @property
    def chance(self) -> float:
        """The accuracy of a guess."""
        return 1 / math.comb(len(self.classes), self.objects)

    @property
    def is_uneven(self) -> bool:
        return bool(self.test_counts) and max(self.test_counts) > UNEVEN * min(self.test_counts)


class Hardware(Stored):
    device: str  # cpu, cuda or mps
    name: str
    threads: int
    shared: bool = False  # other work used the device, so its speeds say little

    @property
    def label(self) -> str:
        return f"{self.name}, {counted(self.threads, 'thread')}" if self.device == "cpu" else self.name


class Environment(Stored):
    code: dict[str, str]
    libraries: dict[str, str]
    hardware: Hardware


class Execution(Stored):
    kernels: list[str] = []
    cuda_graph: bool = False
    compiled: bool = False
    deterministic: bool = False
    resumed_at_steps: list[int] = []


class ProbeResult(Document):
    probe: str  # as tables name it
    unit: str
    images: int
    weights_sha256: str  # of the network that was measured
    source_run: str | None = None
    probe_source: str | None = None  # the whole file, for a probe that is not built in
    code: str = "1"  # the version of what all probes share, such as the attacks' steps
    environment: Environment
    points: list[Point] = []

    @property
    def key(self) -> tuple[str, int, str]:
        """Results can be compared if this is equal."""
        return self.probe, self.images, self.code


class Couplings(Document):
    weights_sha256: str  # of the network that gave them
    examples: list[RoutedExample] = Field(min_length=1)


class Record(Document, Progress):
    """All that is known about one run. Its accuracy is `metrics.test_accuracy`."""

    run_id: str = Field(pattern=r"^[\w-]+$")
    status: Literal["running", "failed", "diverged", "done"]
    error: str | None = None
    settings: Settings
    router_options: dict[str, Option] = {}
    router_sha256: str | None = None
    started: datetime
    finished: datetime | None = None
    data: Data | None = None
    environment: Environment | None = None
    execution: Execution = Execution()
    metrics: Metrics | None = None
    right: str | None = None  # a bit for each test image, packed and in base64: whether it was classified rightly
    evidence: Evidence | None = None
    weights_sha256: str | None = None
    probes: list[ProbeResult] = Field([], exclude=True)  # they are stored beside it, which leaves it as it was
    studies: list[str] = Field([], exclude=True)  # that planned it, as the folder's plans say

    @property
    def is_final(self) -> bool:
        return self.status in ("done", "diverged")

    @property
    def has_learned(self) -> bool:
        return self.status == "done" and COLLAPSED not in self.warnings

    def is_collapse(self, commonest_prediction: float | None) -> bool:
        share, counts = commonest_prediction or 0, self.data.test_counts if self.data else []
        return share == 1 or (share >= COLLAPSED_SHARE and max(counts) < COLLAPSED_SHARE * sum(counts))

    @property
    def title(self) -> str:
        return title(self.settings, self.router_options)

    @property
    def right_images(self) -> "np.ndarray":
        """`right`, unpacked: 1 or 0 for each test image."""
        import numpy as np  # which commands that only list runs do without

        assert self.right and self.data
        return np.unpackbits(np.frombuffer(base64.b64decode(self.right), np.uint8), count=self.data.test_images)

    @property
    def machine(self) -> str:
        """The hardware, with any switch that changes its speed."""
        assert self.environment
        hardware, execution, settings = self.environment.hardware, self.execution, self.settings
        may_be_native = hardware.device == "cpu" and settings.has_router and settings.path == "tuned"
        switches = {
            "compiled": execution.compiled,
            "deterministic": execution.deterministic and hardware.device != "cpu",
            "no native kernels": may_be_native and not any(name.startswith("native") for name in execution.kernels),
        }
        return ", ".join([hardware.label, *(name for name, is_on in switches.items() if is_on)])

    @property
    def classifier_parameters(self) -> int | None:
        """All but the decoder's, which classifies nothing. Networks are compared in size by this."""
        if not (self.metrics and self.data):
            return None
        widths = (POSE_DIM * len(self.data.classes), *DECODER_WIDTHS, math.prod(self.data.image))
        decoder = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
        return self.metrics.parameters - (0 if self.metrics.reconstruction_mse is None else decoder)

    @property
    def warnings(self) -> dict[str, str]:
        """What makes its accuracy less than it seems: a mark for tables, and a sentence."""
        found, metrics, data = {}, self.metrics, self.data
        if metrics and self.is_collapse(share := metrics.commonest_prediction or 0):
            which = "every test image" if share == 1 else f"{share:.1%} of the test images"
            found[COLLAPSED] = f"The model has collapsed: it predicts one class for {which}. {self._remedy}"
        for number, layer in enumerate(self.evidence.layers if self.evidence else [], 1):
            shares = {"saturated": layer.saturated, "dead": max(layer.dead, layer.dead_children)}
            for state, share in shares.items():
                if share >= FAILED_CAPSULES:
                    found.setdefault(
                        f"with {state} capsules", f"At routed layer {number}, {share:.0%} of the capsules are {state}."
                    )
        if data and data.test_copies:
            found[LEAKED] = f"{data.test_copies:,} of the test images are copies of training images."
        return found

    @property
    def _remedy(self) -> str:
        settings, data = self.settings, self.data
        has_few_classes = data and len(data.classes) < 10
        lacking = {
            "--balance true": data and data.is_uneven and not settings.balance,
            "--standardise dataset": settings.standardise == "none",
            "--scale-votes true": has_few_classes and settings.takes("scale_votes") and not settings.scale_votes,
            f"--lr {settings.lr / 4:.1g}": True,
        }
        return f"Try {', '.join(flag for flag, helps in lacking.items() if helps)}, or more steps."

    def __repr__(self) -> str:
        outcome = f"test accuracy {self.metrics.test_accuracy:.2%}" if self.metrics else self.status
        return f"<Record {self.run_id}: {self.title}, {outcome}>"

    __str__ = __repr__

    def model_post_init(self, _: object) -> None:
        if self.status == "done" and not (self.metrics and self.data and self.environment):
            raise ValueError("a finished run needs its metrics, data and environment")


class Diverged(UserError):
    """The run is recorded as diverged, and is not tried again."""

    def __init__(self, record: Record) -> None:
        super().__init__(f"The run {record.run_id} diverged. {record.error} Try a lower --lr.")
        self.record = record


class Damaged(UserError):
    """A file that no version of capsbench could read."""


D = TypeVar("D", bound=Document)


def parse(kind: type[D], text: str | bytes, origin: object) -> D:
    try:
        if (version := Document.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise UserError(
                f"{origin} has format {version}, and this capsbench reads up to {FORMAT_VERSION}. Upgrade capsbench."
            )
        return kind.model_validate(migrated(from_json(text)))
    except (KeyError, TypeError, AttributeError) as error:  # in a document too damaged to migrate
        raise Damaged(f"{origin} is damaged ({error!r}).") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        if all(
            own["type"] in ("extra_forbidden", "literal_error") and "settings" in own["loc"] for own in error.errors()
        ):
            raise UserError(
                f"{origin} has a setting that this capsbench lacks ({cause}). Upgrade capsbench."
            ) from error
        raise Damaged(f"{origin} is damaged ({cause}).") from error
