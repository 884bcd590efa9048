"""A study as it is declared, in a TOML file or by flags. Planning, verdicts, the report and MLflow all read this."""

import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from capsbench.console import counted, listed
from capsbench.errors import UserError, invalid, unknown
from capsbench.extensions.finding import TIMM, TORCHVISION
from capsbench.settings.choices import OPTION, SHORTHANDS, Choices, check_choice, literal
from capsbench.settings.definition import CHOICES, EXTENSIBLE

MAX_CELLS = 100_000
MAX_FILE_BYTES = 1_000_000
STUDIES = Path(__file__).parent / "studies"

MARGIN = 0.5  # points of accuracy, unless a study states its own
USUAL_MARGINS: dict[str, Any] = {"margin": MARGIN, "margins": {"mnist": 0.1}}  # there the whole error is half a point
EACH, ALL, PRESET = "each", "all", "preset"  # in comparisons: any router, every pair, and a setting's usual value
TUNE, TUNE_ON, TRIALS = "tune", "tune_on", "trials"  # axes that say how an arm is tuned
USUAL_TRIALS, MOST_TRIALS = 8, 16
STATEMENT = ("name", "question", "baseline", "comparisons", "margin", "margins", "claims", "version")

Grid = dict[str, Sequence[Any]]  # each axis and its values


class Side(NamedTuple):
    """One side of a comparison, such as `none`, `recon_weight=0` or `em iterations=2`."""

    router: str | None
    values: Choices

    @classmethod
    def parse(cls, text: str) -> "Side":
        assignments = r"([\w.-]+)\s*=\s*([^\s,)]+)"
        router = re.sub(assignments, "", text).strip(" ,()")
        values = {n.replace("-", "_").removeprefix(OPTION): literal(v) for n, v in re.findall(assignments, text)}
        return cls(None if router in ("", EACH) else router, values)


class Study(BaseModel):
    name: str = Field(min_length=1, max_length=100)
    question: str = Field("", max_length=1000)
    baseline: str | None = None  # planning fills this in, and the comparisons too
    comparisons: list[str] = []  # such as "em vs none"
    margin: float = Field(gt=0, le=100)  # in points: a smaller difference does not matter
    margins: dict[str, Annotated[float, Field(gt=0, le=100)]] = {}  # of the data sets that have another
    claims: list[str] = []  # the papers' conclusions that it tests
    version: int | None = Field(None, ge=1)  # of a suite, whose routers are ranked on a leaderboard
    entrant: str | None = None  # the router that was added to a suite

    # The plan's rows take the place of these once it is stored.
    grids: list[Any] = Field([], exclude=True)
    published: list[str] = Field([], exclude=True)  # routers whose runs ship with capsbench
    is_altered: bool = Field(False, exclude=True)  # flags replaced axes, which its comparisons may still name

    def on(self, datasets: Iterable[str]) -> "Study":
        """Without the margins of other data sets."""
        kept = {name: self.margins[name] for name in datasets if name in self.margins}
        return self.model_copy(update={"margins": kept})

    def margin_on(self, dataset: str) -> float:
        return self.margins.get(dataset, self.margin)

    @property
    def margin_text(self) -> str:
        others = listed([f"{margin:g} on {dataset}" for dataset, margin in self.margins.items()])
        return f"{self.margin:g} points{f' ({others})' if others else ''}"

    @property
    def summary(self) -> str:
        if not self.comparisons:
            return "This compares nothing, so its runs are reported as exploratory."
        pairs = (
            f"{self.entrant} with {counted(len(self.comparisons), 'router')}"
            if self.entrant
            else listed(self.comparisons)
        )
        compared = f"It compares {pairs}, with a margin of {self.margin_text}."
        return " ".join(filter(None, (f"Study {self.name}.", self.question, compared)))


def sides_of(comparison: str) -> list[Side]:
    return [Side.parse(half) for half in re.split(r"(?i)\s+vs\.?\s+", comparison.strip())]


def shipped_studies() -> dict[str, Path]:
    return {file.stem: file for file in sorted(STUDIES.glob("*.toml"))}


def study_file(reference: str | Path | None) -> Path:
    path = shipped_studies().get(str(reference or "main")) or Path(reference or "").expanduser()
    if not path.suffix and not path.is_file():
        raise unknown("study", str(reference), shipped_studies())
    return path


def main_routers() -> Sequence[str]:
    return declare().grids[0]["router"]


def declare(
    reference: str | Path | None = None,
    axes: Grid | None = None,
    seeds: object = None,
    tune: bool | None = None,
    tune_on: Choices | None = None,
    trials: int | None = None,
    **statement: Any,
) -> Study:
    """A study's file, by default `main`, with what a user gave beside it. `seeds` is a count."""
    axes = axes or {}
    given = {key: value for key, value in statement.items() if value is not None}
    overrides = _overrides(axes, seeds, tune, tune_on, trials)
    path = study_file(reference)
    (written, grids), (_, (main,)) = _read(path), _read(STUDIES / "main.toml")
    if axes and not reference:
        written = {"name": "ad hoc"}
    if overrides.keys() - {"router"} - ({TUNE} if tune else set()) or given.keys() - {"name", "question"}:
        written.pop("version", None)  # it is no longer that suite
    if "baseline" in given:
        written.pop("comparisons", None)
    if "margin" in given:
        written.pop("margins", None)
    if not reference:
        grids = [{name: values for name, values in main.items() if name != "seed"}]
    grids = [_checked(main | _every_fold(grid | overrides), overrides) for grid in grids]
    if (cells := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_CELLS:
        raise UserError(f"The study has {cells:,} cells, and the limit is {MAX_CELLS:,}.")
    is_altered = bool(axes) and not given.keys() & {"baseline", "comparisons"}
    return _stated({"name": path.stem} | written | given | {"grids": grids, "is_altered": is_altered})


def combinations(grid: Grid) -> Iterator[Choices]:
    """Every cell of the grid but for its seed, with the routers of one comparison side by side."""
    names = sorted(grid.keys() - {"seed"}, key=lambda name: (name != "dataset", name == "router", name))
    for values in itertools.product(*(grid[name] for name in names)):
        yield dict(zip(names, values, strict=True))


def _stated(fields: dict[str, Any]) -> Study:
    lists = {key: [fields[key]] for key in ("comparisons", "claims") if isinstance(fields.get(key), str)}
    try:
        study = Study.model_validate(({} if "margin" in fields else USUAL_MARGINS) | fields | lists, strict=True)
    except ValidationError as error:
        raise invalid(error) from error
    if unclear := [text for text in study.comparisons if text != ALL and len(sides_of(text)) != 2]:
        raise UserError(f"A comparison is two sides such as 'em vs none', or 'all', and not {unclear[0]!r}.")
    return study


def _overrides(axes: Grid, seeds: object, tune: bool | None, tune_on: Choices | None, trials: int | None) -> Grid:
    if seeds is not None and "seed" in axes:
        raise UserError("Give --seeds or --seed, not both.")
    if empty := [name for name, values in axes.items() if not values]:
        raise UserError(f"The axis {empty[0]} is empty.")
    if tune_on and tune_on.keys() & {"seed", "lr"}:
        raise UserError("--tune-on takes settings other than seed and lr.")
    overrides = axes | ({} if seeds is None else {"seed": _seed_range(seeds)})
    overrides |= {TUNE: [True], TUNE_ON: [tune_on]} if tune_on else {}
    overrides |= {} if trials is None else {TUNE: [True], TRIALS: _trials(trials)}
    return overrides | ({} if tune is None else {TUNE: [tune]})


def _every_fold(grid: Grid) -> Grid:
    return ({"seed": range(max(grid["folds"]))} if "folds" in grid else {}) | grid


def _checked(grid: Grid, overrides: Grid) -> Grid:
    if grid.keys() & {TUNE_ON, TRIALS}:
        grid.setdefault(TUNE, [True])
    if "lr" in grid and True in grid.get(TUNE, ()):
        raise UserError("Tuning chooses lr, so it cannot be given too. Leave it out, or pass --no-tune.")
    if TUNE_ON in grid and TUNE_ON not in overrides:  # an axis that is replaced is replaced for the tuning too
        grid[TUNE_ON] = [{name: value for name, value in grid[TUNE_ON][0].items() if name not in overrides}]
    return grid


def _seed_range(count: Any) -> range:
    if type(count) is not int or not 1 <= count <= MAX_CELLS:
        raise UserError(f"seeds cannot be {count!r}: give a whole number; a study has at most {MAX_CELLS:,} cells.")
    return range(count)


def _trials(count: Any) -> list[int]:
    if type(count) is not int or (count and not 3 <= count <= MOST_TRIALS):
        raise UserError(f"trials cannot be {count!r}: give 3 to {MOST_TRIALS}, or 0 to tune the rate alone.")
    return [count]


def _read(path: Path) -> tuple[dict[str, Any], list[Grid]]:
    """A file's statement, and its grids."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"a study file has at most {MAX_FILE_BYTES:,} bytes.")
        content = path.read_bytes()
        table = tomllib.loads(content.decode(json.detect_encoding(content), errors="replace"))
        if not table:
            raise UserError("it is empty.")
        statement = {key: table.pop(key) for key in STATEMENT if key in table}
        parts = table.pop("grid", [{}])
        if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
            raise UserError("write each grid under a line [[grid]].")
        _stated({"name": path.stem} | statement)
        return statement, [_grid(table, path.parent) | _grid(part, path.parent) for part in parts]
    except OSError as error:
        raise UserError(f"Cannot read the study {path}: {error.strerror}.") from error
    except (UserError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"{path}: {error}") from error


def _grid(table: dict[str, Any], folder: Path) -> Grid:
    options = table.get("options", {})
    if not isinstance(options, dict):
        raise UserError("write the routers' options under a line [options].")
    entries = [(key, value) for key, value in table.items() if key != "options"]
    grid: Grid = {}
    for key, value in entries + [(OPTION + key, value) for key, value in options.items()]:
        name, values = _axis(key.replace("-", "_"), value, folder)
        if name in grid:
            raise UserError(f"{key} is given twice, under two spellings.")
        grid[name] = values
    return grid


def _axis(key: str, value: Any, folder: Path) -> tuple[str, Sequence[Any]]:
    if key in STATEMENT:
        raise UserError(f"write {key} above the first [[grid]], since it holds for the whole study.")
    if key == "seeds" and not isinstance(value, list):
        return "seed", _seed_range(value)
    if key == TUNE:
        if not isinstance(value, bool):
            raise UserError(f"tune cannot be {value!r}: give true or false.")
        return key, [value]
    if key == TRIALS:
        return key, _trials(value)
    if key == TUNE_ON:
        proxy = _grid(value, folder) if isinstance(value, dict) else {}
        if not proxy or proxy.keys() & {"seed", "lr", TUNE, TUNE_ON, TRIALS} or max(map(len, proxy.values())) > 1:
            raise UserError('tune_on takes one value for each setting, and no seed or lr: { dataset = "mnist" }.')
        return key, [{name: values[0] for name, values in proxy.items()}]
    name = OPTION + key if key in SHORTHANDS else "seed" if key == "seeds" else key
    values = value if isinstance(value, list) else [value]
    if not values:
        raise UserError(f"the axis {key} is empty.")
    if name.startswith(OPTION):
        return name, values  # each router checks its own
    if name not in CHOICES:
        raise unknown(
            "key", key, [*CHOICES, *SHORTHANDS, *STATEMENT, "seeds", "options", "grid", TUNE, TUNE_ON, TRIALS]
        )
    values = [check_choice(name, value) for value in values]
    return name, [beside(folder, value) for value in values] if name in EXTENSIBLE else values


def beside(folder: Path, reference: str) -> str:
    """Paths in a study or a router start from its file. A bare word is a name."""
    if reference.startswith((TIMM, TORCHVISION)):
        return reference
    path = reference.replace("\\", "/")
    return str(folder.resolve() / Path(path).expanduser()) if "/" in path or Path(path).suffix else reference
