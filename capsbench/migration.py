"""All that is known of earlier formats. A stored document becomes today's as it is read, and its file stays as it was.

A field that an earlier format lacks needs nothing here if its default says what that format meant.
"""

import re
from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 4
Fields = dict[str, Any]
REWRITES = {
    r"(from capsbench\.model\.networks import (?:\([^)]*|.*))\bchannels_last\b": (
        r"from capsbench.model.layers import channels_last; \1Network"
    ),
    r"^(\s*\(?\w+(?:, ?\w+){4}\)? = (?:self\.|(?:self\.)?router\.)?shape)\b(?![\[.])": r"\1[:5]",  # it had no grid
    r"(def route_with\(self, [^,()]+, [^,()]+)\)": r"\1, activation=None)",
}


def migrated(fields: Fields) -> Fields:
    """It keeps its `format_version`, and a document may be stored again, so each step can be taken twice."""
    for version, step in STEPS.items():
        if fields.get("format_version", FORMAT_VERSION) <= version:
            step(fields)
    return fields


def migrated_source(source: str) -> str:
    """A record holds its extensions' source, which may use names that have moved since. Each line keeps its number."""
    for pattern, replacement in REWRITES.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    return source


def _from_format_1(fields: Fields) -> None:
    if matched := fields.get("matched"):
        matched.setdefault("mark", 0.992)  # it knew only affNIST's
    if data := fields.get("data"):
        data["deep_scale"] = (0, 65535)  # it read 16-bit images by their container
    if evidence := fields.get("evidence"):
        may_hide = re.search(r"\.(weighted|dense|weight)\b", fields["settings"].get("router_source") or "")
        evidence["couplings_seen"] = not may_hide  # it did not look


def _from_format_2(fields: Fields) -> None:
    """A plan had no statement. Its rows had a study's name at most."""
    if names := [row["study"] for row in fields.get("rows", []) if row.get("study")]:
        fields["study"] = {"name": names[0], "margin": 0.5}


def _from_format_3(fields: Fields) -> None:
    """Two routers had one form, which is no longer the one that a run starts from. A user's splits stood as given."""
    forms = {"self": {"mean_coupling": False}, "inverted": {"sized_weights": False}}
    for run in fields.get("rows", [fields]):
        if (options := run.get("router_options")) and not run["settings"].get("router_source"):
            options.update(forms.get(run["settings"].get("router"), {}))
        if (settings := run.get("settings", {})).get("data_path") or "dataset" in settings.get("sources", {}):
            settings["as_given"] = True


STEPS: dict[int, Callable[[Fields], None]] = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}
