"""`matrix` and `status`: many runs."""

import json as jsonlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from capsbench.api.results import read_folder
from capsbench.cli import flags
from capsbench.cli.flags import Flag, Texts
from capsbench.console import counted, duration, parse_duration, say, table_lines
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.records.plans import withdraw_plans
from capsbench.records.results import Results
from capsbench.records.status import AWAITS_TUNING, STATES, TUNING_FAILED, RunState, survey
from capsbench.settings.choices import OPTION, Choices, check_choice, literal
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.resources import Cluster
from capsbench.settings.study import MARGIN, USUAL_TRIALS, shipped_studies, study_file
from capsbench.settings.wording import qualified, typed
from capsbench.stop import Stopped

if TYPE_CHECKING:
    from capsbench.api.sweep import Outcome
    from capsbench.studies.running import Preview


def _count(text: str) -> int:
    if not text.isdecimal():
        raise UserError(f"--seeds is a count, not {text!r}. To name the seeds, give --seed {text}.")
    return int(text)


def _proxy(assignments: Sequence[str]) -> Choices:
    return {
        name: literal(text) if name.startswith(OPTION) else check_choice(name, text, from_text=True)
        for name, (*_, text) in flags.assigned(assignments, "--tune-on").items()
    }


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise UserError(f"--shard cannot be {text!r}: give I/N with I from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])


def _minutes(text: str) -> int:
    return math.ceil(parse_duration(text, "--slurm-time") / 60)


StudyName = Annotated[str | None, typer.Argument(help=f"A TOML file, or one of: {', '.join(shipped_studies())}.")]
CELLS = [
    *flags.settings(sweep=True),
    Flag("seeds", str, "Run seeds 0 to COUNT - 1. --seed names them.", parse=_count, metavar="COUNT"),
    flags.TUNE,
    Flag("tune_on", Texts, "Take what was tuned with this, as in dataset=mnist.", parse=_proxy, metavar="NAME=VALUE"),
    Flag("trials", int, f"Of each arm's tuning. By default {USUAL_TRIALS}; 0 tunes the rate alone."),
]
STATEMENT = [
    Flag("name", str, "The study's name. By default its file's, or ad hoc."),
    Flag("question", str, "What the study asks, in plain words."),
    Flag("baseline", str, "A router, or SETTING=VALUE. By default none."),
    Flag("comparisons", Texts, "Or all. By default each router against the baseline.", "--compare", metavar="'A vs B'"),
    Flag("margin", float, f"Points that do not matter. By default {MARGIN}."),
]
CLUSTER = [
    Flag("slurm", bool, "Submit the runs as a Slurm job array."),
    Flag("partition", str, "Slurm partition."),
    Flag("account", str, "Slurm account."),
    Flag("gpus", int, f"For each job, a run on each; 0 trains on CPUs. By default {Cluster.gpus}.", min=0),
    Flag("cpus", int, f"For each job. By default {Cluster.cpus}.", min=1),
    Flag("memory_gb", int, "For each job.", min=1),
    Flag("minutes", str, f"Until a job requeues. By default {Cluster.minutes}m.", "--slurm-time", parse=_minutes),
    Flag("parallelism", int, f"Jobs at once. By default {Cluster.parallelism}.", min=1),
]
SHARD = Flag("shard", str, "Run only part I of N, counted from 1.", parse=_shard, metavar="I/N")


@flags.adding(*CELLS, *STATEMENT, *CLUSTER, *flags.WORKING, SHARD, *flags.EXECUTION)
def matrix(
    study: StudyName = None,
    dry_run: flags.DryRun = False,
    withdraw: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take a declaration back. Its runs stay.")
    ] = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    **keywords: Any,
) -> None:
    """Run a study: routers x data sets x seeds x any setting.

    By default the study `main`. Each setting's flag takes a comma-separated list, which replaces the
    study's axis. The same command again skips finished runs and resumes interrupted ones.
    """
    if withdraw:
        if study or dry_run or keywords:
            raise UserError(
                "--withdraw takes a study's name as the report shows it, and no other flag but --results-dir."
            )
        withdraw_plans(withdraw, results_dir)
        say(f"Withdrew {withdraw}. Its runs stay, and its declaration is now in {results_dir / 'plans/withdrawn'}.")
        return flags.name_next(results_dir, "status")
    cluster = {field.name: keywords.pop(field.name) for field in fields(Cluster) if field.name in keywords}
    if "slurm" in keywords:
        keywords["slurm"] = Cluster(**cluster)
    elif cluster:
        raise UserError("Slurm's options need --slurm.")
    study_file(study)  # a mistyped name is caught before torch is imported

    from capsbench.api.sweep import Sweep

    sweep = Sweep(study, results_dir=results_dir, **keywords)
    if dry_run:
        show_preview(sweep.preview())
        return say("Next: the same command without --dry-run")
    exit_status = show_outcome(sweep.run())
    flags.name_next(results_dir, "status" if exit_status else "report")
    raise typer.Exit(exit_status)


@flags.adding(*CELLS, flags.DEVICE, flags.DATA_DIR)
def status(
    context: typer.Context,
    study: StudyName = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Show done, running, failed and missing runs.

    By default all that were run or planned in the results folder. Given a study or settings, as for
    `matrix`, it shows those cells alone.
    """
    if study or any(flag.name in keywords for flag in CELLS):
        from capsbench.api.sweep import Sweep

        found = Sweep(study, results_dir=results_dir, **keywords).preview(estimate=False)
        cells, studies = found.states, [found.statement.summary]
    else:
        cells, studies = survey(results := read_folder(results_dir)), _progress(results)
    if json:
        rows = [
            {"run_id": cell.settings.run_id, "state": cell.state, "detail": cell.detail}
            | cell.settings.model_dump(exclude={"router_source", "router_fingerprint", "sources"})
            for cell in cells
        ]
        print(jsonlib.dumps(rows, indent=1))
    elif cells:
        _show(cells, STATES)
        for line in studies:
            flags.tell(line)
    else:
        say(f"Nothing has been run or planned in {results_dir}.")
    states = {cell.state for cell in cells}
    if states & {"interrupted", "failed", "missing"}:
        say("The command that began a run or a study resumes it.")
    if states - {"missing"}:
        flags.name_next(results_dir, "report", *([] if "done" in states else ["--section", "not-run"]))
    else:
        flags.name_next(
            results_dir, "matrix", *(flags.typed_again(context, "json", "results_dir") if cells else ["demo"])
        )


def show_preview(found: "Preview", in_full: bool = True, is_study: bool = True) -> None:
    statement, states, left, seconds, device = found
    if in_full and is_study:
        flags.tell(statement.summary)
    if in_full:
        _show(states, STATES)
    if left:
        flags.tell(f"The {counted(left, 'run')} left will take roughly {duration(seconds)} on {device}.")
    if any(state.detail == AWAITS_TUNING for state in states):
        flags.tell("Each search's later trials depend on its first three, so they are not listed yet.")


def show_outcome(outcome: "Outcome") -> int:
    """Returns the exit status. A rate that diverges is a finding of the search, and no fault."""
    _show(outcome.states, ("failed", "diverged"))
    if outcome.failure:
        say(f"Error: {outcome.failure}", whole=True)
    if outcome.failure or any(own.state == "diverged" and not own.settings.is_tuning for own in outcome.states):
        return 1
    if not outcome.is_finished:
        raise Stopped(None)
    return 0


def _progress(results: Results) -> list[str]:
    """A line for each study."""
    lines = []
    for plan in results.studies:
        if plan.study and plan.has_comparisons:
            states = [own.state for own in survey(results, plan.rows) if not own.settings.is_tuning]
            lines.append(f"{plan.statement.summary} Done: {states.count('done'):,} of {counted(len(states), 'run')}.")
    return lines


def _show(cells: Sequence[RunState], states: Sequence[str]) -> None:
    groups: dict[str, list[tuple[str, ...]]] = {}
    for settings, state, detail in cells:
        if state in states:
            changes = departures(settings)
            seed = f"tuning, lr={typed(settings.lr)}" if settings.is_tuning else f"seed {settings.seed}"
            protocol = qualified(settings.preset, changes | ({"lr": None} if settings.is_tuning else {}))
            method = qualified(settings.method, option_departures(settings, settings.options))
            run_id = "-" if detail in (AWAITS_TUNING, TUNING_FAILED) else settings.run_id
            groups.setdefault(f"{settings.dataset}, {protocol}", []).append((state, run_id, method, seed, detail))
    for heading, rows in sorted(groups.items()):
        rows.sort(key=lambda row: (STATES.index(row[0]), row[2], len(row[3]), row[3]))
        flags.tell(heading)
        print(*table_lines([""] * 5, rows, labels=4), "", sep="\n")
    counts = Counter(cell.state for cell in cells)
    flags.tell(
        f"{counted(len(cells), 'cell')}: {', '.join(f'{counts[s]:,} {s}' for s in STATES if counts[s]) or 'none'}."
    )
