"""Finished records, plans and benchmarks as one zip file, to carry to another machine. Weights stay behind."""

import json
import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from capsbench.errors import UserError
from capsbench.files import make_writable_folder, remove_drafts, replacing, write_atomically
from capsbench.records.bench import Bench
from capsbench.records.packs import read_packs
from capsbench.records.plans import Plan
from capsbench.records.schema import Couplings, Document, ProbeResult, Record, parse

PATTERNS = (
    "*/record.json",
    "*/reconstructions.png",
    "*/couplings.json",
    "*/probes/*.json",
    "plans/*.json",
    "bench/*.json",
    "checks/*.json",
)
MEMBER = re.compile(
    r"(bench|checks|plans)/\w+\.json|[0-9a-f]{12}/((record|couplings)\.json|reconstructions\.png|probes/[\w@-]+\.json)"
)
MAX_MEMBER_BYTES = 2**24


class Checks(Document):
    """What became of each CUDA test, with one version of the code on one kind of hardware."""

    hardware: str
    code: dict[str, str]
    outcomes: dict[str, str] = {}  # passed, skipped, or why it failed
    complete: bool = False

    @property
    def failures(self) -> list[str]:
        return [test for test, outcome in self.outcomes.items() if outcome not in ("passed", "skipped")]

    @property
    def is_well(self) -> bool:
        return "passed" in self.outcomes.values() and not self.failures


KINDS: dict[str, type[Document]] = {"bench": Bench, "checks": Checks, "plans": Plan}  # by folder


class Merged(NamedTuple):
    added: list[Document]
    kept: int  # files that the folder had already


def archived_files(results_dir: Path) -> list[Path]:
    files = (file for pattern in PATTERNS for file in sorted(results_dir.glob(pattern)))
    return [file for file in files if MEMBER.fullmatch(file.relative_to(results_dir).as_posix())]


def pack(results_dir: Path, archive: Path) -> None:
    with replacing(archive) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in _members(results_dir).items():
            zipped.writestr(name, portable(name, content))


def copy(results_dir: Path, to: Path, is_wanted: Callable[[Document], bool]) -> None:
    """Some of its documents, as they would go into an archive."""
    copies = {}
    for name, content in _members(results_dir).items():
        with suppress(UserError):  # the report names a damaged one
            if name.endswith(".json") and is_wanted(_parse(name, content, results_dir)):
                copies[to / name] = portable(name, content)
    for path, content in copies.items():
        make_writable_folder(path.parent)
        write_atomically(path, content)


def merge(archive: Path, results_dir: Path) -> Merged:
    """All is checked before anything is written. Only unfinished benchmarks and checks are ever replaced."""
    members = _read(archive)
    documents = {name: _parse(name, content, archive) for name, content in members.items() if name.endswith(".json")}
    new = [name for name in members if not _is_settled(name, results_dir)]
    for name in sorted(new, key=lambda name: name.endswith("record.json")):  # a run counts once it has its record
        make_writable_folder((path := results_dir / name).parent)
        remove_drafts(path.parent, path.name)
        write_atomically(path, members[name])
    return Merged([documents[name] for name in new if name in documents], len(documents.keys() - new))


def _members(results_dir: Path) -> dict[str, bytes]:
    """A packed run travels as a record of its own, with its probes inside."""
    packed = {f"{run_id}/record.json": line.text for run_id, line in read_packs(results_dir).items()}
    files = {path.relative_to(results_dir).as_posix(): path.read_bytes() for path in archived_files(results_dir)}
    return {name: content for name, content in packed.items() if MEMBER.fullmatch(name)} | files


def portable(name: str, content: bytes) -> bytes:
    """A record or a plan keeps only the names of the user's files, and not where they were."""
    if not (name.endswith("record.json") or name.startswith("plans/")):
        return content
    return without_paths(content, indent=1).encode() + b"\n"


def without_paths(text: str | bytes, indent: int | None = None) -> str:
    def named(fields: dict[str, Any]) -> dict[str, Any]:
        places: dict[str, Any] = {
            key: Path(fields[key]).name for key in ("router_path", "data_path") if fields.get(key)
        }
        if isinstance(fields.get("paths"), dict):
            places["paths"] = {kind: Path(place).name for kind, place in fields["paths"].items()}
        return fields | places

    return json.dumps(json.loads(text, object_hook=named), indent=indent)


def _read(archive: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(archive) as zipped:
            for member in zipped.infolist():
                if not MEMBER.fullmatch(member.filename) or member.file_size > MAX_MEMBER_BYTES:
                    raise UserError(f"{archive} is not from `capsbench contribute`: it holds {member.filename!r}.")
            return {name: zipped.read(name) for name in zipped.namelist()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{archive} is damaged, or is no zip file: {error}.") from error


def _parse(name: str, content: bytes, origin: Path) -> Document:
    folder, where = name.partition("/")[0], f"{name} in {origin}"
    if folder in KINDS:
        return parse(KINDS[folder], content, where)
    if "/probes/" in name:
        return parse(ProbeResult, content, where)
    if name.endswith("couplings.json"):
        return parse(Couplings, content, where)
    record = parse(Record, content, where)
    if not (record.is_final and folder == record.run_id == record.settings.run_id):
        raise UserError(f"{where} is not the finished run that its name says.")
    return record


def _is_settled(name: str, results_dir: Path) -> bool:
    folder, path = name.partition("/")[0], results_dir / name
    if folder not in KINDS and "/probes/" not in name:  # a probe's result names the weights that it is of
        return (results_dir / folder / "record.json").exists() or folder in read_packs(results_dir)
    return path.exists() and getattr(_parse(name, path.read_bytes(), results_dir), "complete", True)
