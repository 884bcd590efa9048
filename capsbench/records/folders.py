"""A results folder: one folder for each run, named by its id. Finished runs may also lie in packs."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from capsbench.console import say
from capsbench.errors import UserError, describe
from capsbench.files import make_writable_folder, replace, set_aside, write_atomically
from capsbench.records.packs import Line, read_packs
from capsbench.records.schema import Couplings, D, Damaged, Document, ProbeResult, Record, parse

DEFAULT_RESULTS_DIR = Path("results/runs")
_INSTALLED = Path(__file__).parents[1] / "published"
PUBLISHED_DIR = _INSTALLED if _INSTALLED.exists() else Path(__file__).parents[2] / "results/published"
EXAMPLE = "example"  # the model that ships
NO_RUNS = "There are no runs in {}. For a first one: capsbench run --router dynamic --dataset digits --preset quick"


@dataclass(frozen=True)
class RunFolder:
    """`record.json` is written last, and only when final, so copying folders together never undoes a run."""

    path: Path

    record = property(lambda self: self.path / "record.json")
    unfinished = property(lambda self: self.path / "unfinished.json")
    checkpoint = property(lambda self: self.path / "checkpoint.safetensors")
    weights = property(lambda self: self.path / "weights.safetensors")
    predictions = property(lambda self: self.path / "predictions.safetensors")
    picture = property(lambda self: self.path / "reconstructions.png")
    couplings = property(lambda self: self.path / "couplings.json")
    _draft = property(lambda self: self.path / ".draft")

    def read(self, packed: Mapping[str, Line] | None = None) -> Record | None:
        """`packed` spares a caller who reads many runs a look at the packs for each."""
        packed = read_packs(self.path.parent) if packed is None else packed
        if (line := packed.get(self.path.name)) and not self.record.exists():
            return parse(Record, *line)
        for path in (self.record, self.unfinished, self.record):  # the run may end between two looks
            try:
                return read_document(Record, path)
            except (FileNotFoundError, NotADirectoryError):
                continue
        return None

    def read_probes(self, record: Record) -> tuple[list[ProbeResult], list[str]]:
        """Those of its present weights, and a message for each file that cannot be read. A file outranks a pack."""
        results, problems = read_documents(ProbeResult, self.path.glob("probes/*.json"))
        own = {probe.key: probe for probe in record.probes + results if probe.weights_sha256 == record.weights_sha256}
        return list(own.values()), problems

    def read_couplings(self, record: Record) -> Couplings | None:
        """Of its present weights. They can be worked out again, so damage is no fault."""
        found = read_documents(Couplings, [self.couplings])[0]
        return next((couplings for couplings in found if couplings.weights_sha256 == record.weights_sha256), None)

    def write_probe(self, result: ProbeResult) -> None:
        name = re.sub(r"[^\w@-]+", "-", "-".join(map(str, result.key)).removesuffix("-1"))
        make_writable_folder(self.path / "probes")
        write_document(self.path / "probes" / f"{name}.json", result)

    def has_ended(self) -> bool:
        """Not with a damaged record or weights. One from a later release counts, so that it is never replaced."""
        try:
            is_stored = self.record.exists() or self.path.name in read_packs(self.path.parent)
            record = self.read() if is_stored else None
            return record is not None and not self.has_damaged_weights(record)
        except Damaged:
            return False
        except UserError:
            return True

    def has_damaged_weights(self, record: Record) -> bool:
        """Absent weights are no damage: records are often carried without them."""
        if not (record.weights_sha256 and self.weights.exists()):
            return False
        status = self.weights.stat()
        return _sha256(self.weights.resolve(), status.st_mtime_ns, status.st_size) != record.weights_sha256

    def set_aside_damage(self) -> None:
        for path in (self.record, self.unfinished):
            with suppress(FileNotFoundError, NotADirectoryError):
                try:
                    read_document(Record, path)
                except Damaged as error:
                    say(f"{error} It is set aside as {set_aside(path).name}, and the run is trained again.")

    def new_draft(self) -> "RunFolder":
        """Where a result is gathered, so that an earlier one stays whole until `take_draft`."""
        self._draft.mkdir(exist_ok=True)
        return RunFolder(self._draft)

    def take_draft(self) -> None:
        """If it is whole. Whatever a killed process left of this, the next call finishes or discards."""
        if RunFolder(self._draft).record.exists():
            for file in sorted(self._draft.iterdir(), key=lambda file: file.name == self.record.name):
                replace(file, self.path / file.name)
            self._tidy()
        shutil.rmtree(self._draft, ignore_errors=True)

    def write(self, record: Record) -> None:
        write_document(self.record if record.is_final else self.unfinished, record)
        if record.is_final:
            self._tidy()

    def lock(self) -> FileLock:
        """Held while training. The system releases it when a process dies."""
        return FileLock(self.path / "lock")

    def is_training(self) -> bool:
        try:
            with self.lock().acquire(blocking=False):
                return False
        except Timeout:
            return True
        except OSError:  # a folder that may only be read
            return False

    def _tidy(self) -> None:
        for file in (self.unfinished, self.checkpoint):
            with suppress(FileNotFoundError, PermissionError):  # on Windows, another process may be reading it
                file.unlink()


@cache
def _sha256(path: Path, modified: int, size: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_document(kind: type[D], path: Path) -> D:
    return parse(kind, path.read_bytes(), path)


def write_document(path: Path, document: Document) -> None:
    write_atomically(path, document.model_dump_json(indent=1).encode() + b"\n")


def read_documents(kind: type[D], paths: Iterable[Path]) -> tuple[list[D], list[str]]:
    """Those that can be read, and a message for each that cannot."""
    documents, problems = [], []
    for path in sorted(paths):
        try:
            documents.append(read_document(kind, path))
        except (UserError, OSError) as error:
            problems.append(describe(error))
    return documents, problems


def read_runs(results_dir: Path) -> tuple[dict[RunFolder, Record], list[str]]:
    """Each run once, with its probes, and a message for each record that cannot be read."""
    found: dict[str, tuple[RunFolder, Record]] = {}
    problems, packed = [], read_packs(results_dir)
    for folder in _folders(results_dir):
        try:
            record = folder.read(packed)
        except (UserError, OSError) as error:
            problems.append(describe(error))
            continue
        if record and not (record.run_id in found and found[record.run_id][1].is_final):
            record.probes, unread = folder.read_probes(record)
            found[record.run_id], problems = (folder, record), problems + unread
    return dict(found.values()), problems


def _folders(results_dir: Path) -> list[RunFolder]:
    """A packed run need have no folder on disk."""
    names = {entry.name for entry in results_dir.glob("*")} | read_packs(results_dir).keys()
    return [RunFolder(results_dir / name) for name in sorted(names)]


def find_model(reference: str | Path, results_dir: Path) -> tuple[RunFolder, Record]:
    """As `find_run`, or the example."""
    is_example = reference == EXAMPLE and not RunFolder(Path(EXAMPLE)).read()
    return find_run(next((PUBLISHED_DIR / EXAMPLE).iterdir()) if is_example else reference, results_dir)


def find_run(reference: str | Path, results_dir: Path, or_published: bool = False) -> tuple[RunFolder, Record]:
    """A run by its folder, its record file, its id, or the start of its id. A published one needs its whole id."""
    path = Path(reference).expanduser()
    if path.exists() or path.name in read_packs(path.parent):
        candidates = [RunFolder(path.parent if path.is_file() else path)]
    else:
        candidates = [folder for folder in _folders(results_dir) if folder.path.name.startswith(str(reference))]
    runs = [(folder, record) for folder in candidates if (record := folder.read())]
    if not runs and or_published and str(reference) in read_packs(PUBLISHED_DIR):
        return find_run(reference, PUBLISHED_DIR)
    if not runs and reference == EXAMPLE:
        raise UserError(f"The {EXAMPLE} serves only predict, inspect and explore. For this, train a run of your own.")
    if not runs:
        raise UserError(f"There is no run {str(reference)!r} in {results_dir}. `capsbench status` lists them.")
    if len(runs) > 1:
        raise UserError(f"{str(reference)!r} starts the ids of {len(runs)} runs. Give more of it.")
    return runs[0]
