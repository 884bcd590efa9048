"""Finished runs as JSON Lines, in `packs/*.jsonl`: each line is a record, with its probes inside."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

PACKS = "packs"
RUN_ID = re.compile(rb'"run_id": ?"([\w-]+)"')  # far faster than parsing the line


class Line(NamedTuple):
    text: bytes
    origin: str


def read_packs(results_dir: Path) -> Mapping[str, Line]:
    """By run id. A line that has none goes by its place, so that reading it reports the damage."""
    packs = sorted((results_dir.absolute() / PACKS).glob("*.jsonl"))
    return _lines(tuple((pack, (status := pack.stat()).st_mtime_ns, status.st_size) for pack in packs)) if packs else {}


@lru_cache(maxsize=4)
def _lines(packs: tuple[tuple[Path, int, int], ...]) -> dict[str, Line]:
    lines = {}
    for pack, *_ in packs:
        for number, text in enumerate(pack.read_bytes().splitlines(), 1):
            if text.strip():
                name = found[1].decode() if (found := RUN_ID.search(text)) else f"{pack.name}-{number}"
                lines[name] = Line(text, f"Line {number} of {pack}")
    return lines
