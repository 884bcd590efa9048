"""Getting a data set's files into place."""

import gzip
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from hashlib import md5
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock, Timeout

from capsbench.console import say, size, stderr
from capsbench.errors import UserError
from capsbench.files import make_writable_folder, replacing

SILENCE_SECONDS = 30  # a server that sends nothing for this long is given up
LOCK_SECONDS = 3600
BAD_RANGE = 416  # HTTP's status
NEARBY = 4  # levels of the data folder


@dataclass(frozen=True)
class Archive:
    """A file that a data set needs: where it comes from, and how to verify it."""

    path: str  # under the data folder
    files: dict[str, str | None]  # what it unpacks to there, or else itself; each with its MD5 if one is published
    mirrors: Sequence[str]  # the URLs of folders that hold it
    unzipped_md5: str | None = None  # for one .gz file that is kept as it comes, but may be found unzipped

    def urls(self) -> list[str]:
        override = os.environ.get("CAPSBENCH_MIRROR")
        if override:
            return [f"{override.rstrip('/')}/{self.path}"]
        return [f"{mirror.rstrip('/')}/{Path(self.path).name}" for mirror in self.mirrors]

    def is_unpacked(self, data_dir: Path) -> bool:
        return all(self.locate(data_dir, name) for name in self.files)

    def locate(self, data_dir: Path, name: str) -> Path | None:
        """In its place; or, by its checksum, under a name that differs in punctuation or in a folder nearby."""
        if (data_dir / name).is_file():
            return data_dir / name
        alike = _alike(data_dir, name) if self.files[name] else []
        alike += _alike(data_dir, name.removesuffix(".gz")) if self.unzipped_md5 else []
        known = self.files[name], self.unzipped_md5
        return next((file for file in alike if _md5(file, file.stat().st_mtime_ns) in known), None)

    def read(self, data_dir: Path, name: str) -> bytes:
        content = (self.locate(data_dir, name) or data_dir / name).read_bytes()
        if not self.is_intact(name, content):
            raise UserError(
                f"{data_dir / name} is damaged, or is another file: its MD5 is not the published one. "
                "Delete it, and it will be fetched again."
            )
        return content

    def is_intact(self, name: str, content: bytes) -> bool:
        known = self.files[name], self.unzipped_md5
        return not self.files[name] or md5(content, usedforsecurity=False).hexdigest() in known


def fetch(archive: Archive, data_dir: Path) -> None:
    """Unpack the archive if its files are not there yet, after downloading it if it is not there either."""
    if archive.is_unpacked(data_dir):
        return
    target = data_dir / archive.path
    make_writable_folder(target.parent)
    try:
        with FileLock(f"{target}.lock", timeout=LOCK_SECONDS):
            if archive.is_unpacked(data_dir):  # another process fetched it while this one waited
                return
            if target.exists():
                _unpack(archive, data_dir, "Delete it, and it will be fetched again.")
            elif not any(_unpacks(archive, data_dir, other) for other in _alike(data_dir, archive.path)):
                _download_and_unpack(archive, data_dir)
    except Timeout as error:
        raise UserError(f"Another process has been fetching {target} for an hour. Stop it first.") from error


def _download_and_unpack(archive: Archive, data_dir: Path) -> None:
    """What a broken download got is kept, and the next goes on from it. If that spoils the file, it starts afresh."""
    target, causes, urls = data_dir / archive.path, [], archive.urls()
    begun = target.with_name(f"{target.name}.begun")
    while urls:
        url, start = urls.pop(0), begun.stat().st_size if begun.exists() else 0
        try:
            _download(url, begun, start)
            begun.replace(target)
            _unpack(archive, data_dir, "")
            return
        except (OSError, ValueError, ImportError) as error:  # a clone that is not installed may lack pooch
            is_spoilt = target.exists() or getattr(getattr(error, "response", None), "status_code", 0) == BAD_RANGE
            target.unlink(missing_ok=True)
            if is_spoilt or (begun.exists() and not begun.stat().st_size):
                begun.unlink(missing_ok=True)
            if is_spoilt and start:
                urls.insert(0, url)
            else:
                causes.append(f"{url} ({getattr(error, 'strerror', None) or error})")
    missing = next(name for name in archive.files if not archive.locate(data_dir, name))
    raise UserError(
        f"{data_dir / missing} is missing, and could not be fetched from {' or '.join(causes)}. "
        f"Put {target.name} in {target.parent} by hand."
    )


def _download(url: str, begun: Path, start: int) -> None:
    say(f"Downloading {url}" + (f", from {size(start)} on" if start else ""), whole=True)
    if url.startswith("file:"):
        shutil.copyfile(url2pathname(urlsplit(url).path), begun)
        return
    import pooch

    headers = {"Range": f"bytes={start}-"} if start else {}
    with begun.open("ab") as file:
        pooch.HTTPDownloader(stderr.is_terminal, timeout=SILENCE_SECONDS, headers=headers)(url, file, None)


def _alike(data_dir: Path, name: str) -> list[Path]:
    """Such as `train-images.idx3-ubyte` for `MNIST/raw/train-images-idx3-ubyte`."""
    pattern = re.sub(r"[-._]", "[-._]", Path(name).name)
    return [file for depth in range(NEARBY) for file in sorted(data_dir.glob("*/" * depth + pattern)) if file.is_file()]


@cache
def _md5(file: Path, modified: int) -> str:
    return md5(file.read_bytes(), usedforsecurity=False).hexdigest()


def _unpacks(archive: Archive, data_dir: Path, source: Path) -> bool:
    with suppress(UserError):
        if all(archive.files.values()) and archive.path not in archive.files:
            _unpack(archive, data_dir, "", source)
    return archive.is_unpacked(data_dir)


def _unpack(archive: Archive, data_dir: Path, advice: str, source: Path | None = None) -> None:
    source = source or data_dir / archive.path
    if archive.path in archive.files:  # it is kept as it comes
        if not archive.is_intact(archive.path, source.read_bytes()):
            raise UserError(f"{source} does not have the published MD5.")
        return
    try:
        for name in archive.files:
            (data_dir / name).parent.mkdir(exist_ok=True)
            with _member(source, Path(name).name) as member, replacing(data_dir / name) as file:
                shutil.copyfileobj(member, file)
                file.flush()
                if not archive.is_intact(name, Path(file.name).read_bytes()):
                    raise LookupError(f"{Path(name).name} in it does not have the published MD5")
    except (LookupError, EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} is damaged: {error}. {advice}".strip()) from error


@contextmanager
def _member(archive: Path, name: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Members are only read, by their last name, so an archive never chooses where files go."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield zipped.open({Path(entry).name: entry for entry in zipped.namelist()}[name])
    elif archive.name.endswith(".tar.gz"):
        with tarfile.open(archive) as tar:
            yield {Path(entry.name).name: file for entry in tar if (file := tar.extractfile(entry))}[name]
    else:
        with gzip.open(archive) as unpacked:
            yield unpacked
