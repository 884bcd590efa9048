"""`matrix` and `status`: many runs."""

import json as jsonlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from capsbench.api.results import read_folder
from capsbench.cli import flags
from capsbench.console import counted, duration, parse_duration, say, table_lines
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.records.results import Results
from capsbench.records.status import AWAITS_TUNING, STATES, TUNING_FAILED, RunState, survey
from capsbench.settings.choices import OPTION, Choices, check_choice
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.resources import Cluster, Resources, data_folder
from capsbench.settings.study import MARGIN, USUAL_TRIALS, Grid, Study, declare, shipped_studies
from capsbench.settings.wording import qualified, typed
from capsbench.stop import Stop

if TYPE_CHECKING:
    from capsbench.studies.running import Preview

StudyName = Annotated[str | None, typer.Argument(help=f"A TOML file, or one of: {', '.join(shipped_studies())}.")]
Tune = Annotated[
    bool | None,
    typer.Option("--tune/--no-tune", help="First choose each arm's rate, loss and options, on validation images."),
]
TuneOn = Annotated[
    flags.Texts, typer.Option(metavar="NAME=VALUE", help="Take what was tuned with this instead, as in dataset=mnist.")
]
Trials = Annotated[
    int | None, typer.Option(help=f"Of each arm's tuning. By default {USUAL_TRIALS}; 0 tunes the rate alone.")
]
Seeds = Annotated[str | None, typer.Option(metavar="COUNT", help="Run seeds 0 to COUNT - 1. --seed names them.")]


@flags.with_settings(sweep=True)
def matrix(
    axes: Grid,
    study: StudyName = None,
    seeds: Seeds = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what is done and what is left.")] = False,
    time_limit: flags.TimeLimit = None,
    devices: flags.Devices = None,
    jobs: flags.Jobs = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only part I of N, counted from 1.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as a Slurm job array.")] = False,
    partition: Annotated[str | None, typer.Option(help="Slurm partition.")] = None,
    account: Annotated[str | None, typer.Option(help="Slurm account.")] = None,
    gpus: Annotated[
        int, typer.Option(min=0, help="GPUs for each Slurm job, a run on each; 0 trains on CPUs.")
    ] = Cluster.gpus,
    cpus: Annotated[int, typer.Option(min=1, help="CPUs for each Slurm job.")] = Cluster.cpus,
    memory_gb: Annotated[int | None, typer.Option(min=1, help="Memory for each Slurm job.")] = None,
    slurm_time: Annotated[
        str, typer.Option(help="Time for each Slurm job, before it requeues.")
    ] = f"{Cluster.minutes}m",
    parallelism: Annotated[int, typer.Option(min=1, help="Slurm jobs at once.")] = Cluster.parallelism,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    no_mlflow: flags.NoMlflow = False,
    deterministic: flags.Deterministic = False,
    compile: flags.Compile = None,
    shared_device: flags.SharedDevice = False,
    checkpoint_seconds: flags.CheckpointSeconds = 30,
    tune: Tune = None,
    tune_on: TuneOn = None,
    trials: Trials = None,
    name: Annotated[str | None, typer.Option(help="The study's name. By default its file's, or ad hoc.")] = None,
    question: Annotated[str | None, typer.Option(help="What the study asks, in plain words.")] = None,
    baseline: Annotated[str | None, typer.Option(help="A router, or SETTING=VALUE. By default none.")] = None,
    compare: Annotated[
        flags.Texts, typer.Option(metavar="'A vs B'", help="Or all. By default each router against the baseline.")
    ] = None,
    margin: Annotated[float | None, typer.Option(help=f"Points that do not matter. By default {MARGIN}.")] = None,
) -> None:
    """Run a study: routers x data sets x seeds x any setting.

    By default the study `main`. Each setting's flag takes a comma-separated list, which replaces the
    study's axis. The same command again skips finished runs and resumes interrupted ones.
    """
    stop = flags.stop_after(time_limit)
    stated = {"name": name, "question": question, "baseline": baseline, "comparisons": compare or None}
    declared = _declared(study, axes, seeds, tune, tune_on, trials, **stated, margin=margin)
    minutes = math.ceil(parse_duration(slurm_time, "--slurm-time") / 60)
    cluster = Cluster(partition, gpus, cpus, memory_gb, minutes, parallelism, account)
    if slurm and (devices or jobs):
        raise UserError("With --slurm, use --gpus and --parallelism in place of --devices and --jobs.")
    if not slurm and cluster != Cluster():
        raise UserError("Slurm's options need --slurm.")

    resources = Resources(
        flags.split_list(devices, "--devices"), jobs, cluster if slurm else None, _shard(shard), isolated=True
    )

    from capsbench.studies.running import Runtime, preview, run_study

    how = (deterministic, compile, shared_device, checkpoint_seconds)
    runtime = Runtime(results_dir, data_folder(data_dir), None, *how)
    if not dry_run:
        exit_status = exit_status_of(run_study(declared, runtime, resources, stop, not no_mlflow), stop)
        flags.name_next(results_dir, "status" if exit_status else "report")
        raise typer.Exit(exit_status)
    show_preview(preview(declared, runtime, resources, estimate=not slurm))
    say("Next: the same command without --dry-run")


@flags.with_settings(sweep=True)
def status(
    axes: Grid,
    study: StudyName = None,
    seeds: Seeds = None,
    device: flags.Device = None,
    data_dir: flags.DataDir = None,
    results_dir: flags.ResultsDir = DEFAULT_RESULTS_DIR,
    json: flags.Json = False,
    tune: Tune = None,
    tune_on: TuneOn = None,
    trials: Trials = None,
) -> None:
    """Show done, running, failed and missing runs.

    By default all that were run or planned in the results folder. Given a study or settings, as for
    `matrix`, it shows those cells alone.
    """
    if study or axes or seeds or tune or tune_on or trials is not None:
        declared = _declared(study, axes, seeds, tune, tune_on, trials)

        from capsbench.studies.running import Runtime, preview

        found = preview(declared, Runtime(results_dir, data_folder(data_dir)), Resources([device]), estimate=False)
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
    flags.name_next(
        results_dir, *(["report"] if any(cell.state == "done" for cell in cells) else ["matrix", "--dry-run"])
    )


def show_preview(found: "Preview", in_full: bool = True) -> None:
    statement, states, left, seconds, device = found
    if in_full:
        flags.tell(statement.summary)
        _show(states, STATES)
    if left:
        flags.tell(f"The {counted(left, 'run')} left take roughly {duration(seconds)} on {device}.")
    if any(state.detail == AWAITS_TUNING for state in states):
        flags.tell("Each search's later trials depend on its first three, so they are not listed yet.")


def _declared(
    study: str | None,
    axes: Grid,
    seeds: str | None,
    tune: bool | None,
    tune_on: flags.Texts,
    trials: int | None,
    **statement: object,
) -> Study:
    if seeds and "," in seeds:
        raise UserError(f"--seeds is a count. For these seeds, give --seed {seeds}.")
    count = int(seeds) if seeds and seeds.isdecimal() else seeds
    return declare(study, axes, count, tune, _proxy(tune_on or []), trials, **statement)


def _progress(results: Results) -> list[str]:
    """A line for each study."""
    lines = []
    for plan in results.studies:
        if plan.study and plan.has_comparisons:
            states = [own.state for own in survey(results, plan.rows) if not own.settings.is_tuning]
            lines.append(f"{plan.statement.summary} Done: {states.count('done'):,} of {counted(len(states), 'run')}.")
    return lines


def _proxy(assignments: Sequence[str]) -> Choices:
    choices: Choices = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or (name := name.strip().replace("-", "_")) in ("seed", "lr"):
            raise UserError(f"--tune-on takes NAME=VALUE for a setting other than seed and lr, not {assignment!r}.")
        if name.startswith(OPTION):
            choices |= flags.single(flags.option_grid([assignment.removeprefix(OPTION)]))
        else:
            choices[name] = check_choice(name, text, from_text=True)
    return choices


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise UserError(f"--shard cannot be {text!r}: give I/N with I from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])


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


def exit_status_of(states: Sequence[RunState], stop: Stop) -> int:
    _show(states, ("failed", "diverged"))
    # A rate that diverges is a finding of the search, and no fault.
    found = {"done" if c.settings.is_tuning and c.state == "diverged" else c.state for c in states} | {"done"}
    if stop.signal_number or (found != {"done"} and not found & {"failed", "diverged"}):
        stop.check()
    return int(found != {"done"})
