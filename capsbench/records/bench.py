"""The record of one `capsbench bench`."""

from datetime import datetime
from pathlib import Path

from capsbench.files import make_writable_folder
from capsbench.records.folders import read_documents, write_document
from capsbench.records.schema import Document, Environment, Execution
from capsbench.settings.definition import digest
from capsbench.training.progress import Stored

ROUNDS = 5  # by default


class Timing(Stored):
    """Seconds."""

    median: float
    least: float
    most: float
    floor: float | None


class Size(Stored):
    batch: int
    image_size: int
    classes: int
    colours: int = 1
    capsule_layers: int | None = None  # by default the preset's
    dataset: str | None = None  # whose shape and augmentation the random images have


class Measurement(Stored):
    size: Size
    router: str
    path: str  # plain, tuned or compiled; or peer, with its name as the router
    children: int
    backbone: str | None = None  # a pretrained one, with its size
    error: str | None = None
    timings: dict[str, Timing] = {}  # of step, inference and router
    peak_memory_bytes: int | None = None
    router_memory_bytes: int | None = None
    flops: int | None = None  # to classify one image
    first_step_seconds: float | None = None
    execution: Execution = Execution()

    @property
    def method(self) -> str:
        """The router, without its options."""
        return self.router.partition(" (")[0]


class PassMeasurement(Stored):
    sizes: tuple[int, ...]  # B, I, K, J, D
    kind: str
    backend: str
    timing: Timing  # forward and backward


class LayerMeasurement(Stored):
    """Each pair is of the default and of `einsum`."""

    sizes: tuple[int, ...]  # B, I, K, J, D
    is_shared: bool  # whether all children have one W
    way: str  # that the default took
    timings: tuple[Timing, Timing]  # forward and backward
    memory_bytes: tuple[int | None, int | None]


class Bench(Document):
    started: datetime
    command: str
    preset: str
    rounds: int
    environment: Environment
    matmul_flops_per_second: float
    copy_bytes_per_second: float
    measurements: list[Measurement]
    passes: list[PassMeasurement] = []
    layers: list[LayerMeasurement] = []
    complete: bool = True


def save_bench(bench: Bench, results_dir: Path) -> Path:
    path = results_dir / "bench" / f"{digest([bench.started.isoformat(), bench.command])[:12]}.json"
    make_writable_folder(path.parent)
    write_document(path, bench)
    return path


def read_benches(results_dir: Path) -> tuple[list[Bench], list[str]]:
    """The latest of each command on each kind of hardware."""
    benches, problems = read_documents(Bench, results_dir.glob("bench/*.json"))
    benches.sort(key=lambda bench: (bench.complete, bench.started))
    return list({(bench.command, bench.environment.hardware.label): bench for bench in benches}.values()), problems
