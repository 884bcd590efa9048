"""The interface of each release. A file in `released/` is what this one printed, when it was run on that commit."""

import contextlib
import inspect
import io
import json
import sys
from pathlib import Path

import pytest
import torch
import typer

import capsbench
from capsbench.cli import app, main
from capsbench.migration import FORMAT_VERSION

ROUTER = '''"""A router as the release took it, whose names a base class must leave free."""
import torch
from capsbench import *

class Old(Router):
    def __init__(self, shape, options):
        super().__init__(shape, options)
        self.progress, self.log, self.votes = 0.5, torch.nn.Parameter(torch.ones(())), 2

    def route(self, votes):
        return Capsules.from_pose(squash(votes.agree(self.log * self.progress * votes.total()) * self.votes))
'''
COMMON = "--dataset digits --preset quick --channels 8 --types 2 --batch-size 16 --max-steps 6 --test-limit 40"
COMMON += " --read-out fixed"  # the changelog's upgrade step
RUNS = [
    "--router none --recon-weight 0",
    "--router dynamic --iterations 2 --detach --zero-logit --shared-weights --padding same --init truncated",
    "--router em --loss spread -o centre=false --schedule exponential --path plain",
    "--router attention --backbone resnet --standardise dataset --flip true --jitter true --crop 22",
    "--router old.py --decoder unmasked --seed 3",
    "--model cnn",
]


def signatures():
    found = {name: getattr(capsbench, name) for name in capsbench.__all__}
    for name, kind in list(found.items()):
        if inspect.isclass(kind) and not issubclass(kind, tuple):
            found |= {f"{name}.{n}": f for n, f in vars(kind).items() if inspect.isfunction(f) and n[0] != "_"}
    found = {
        name: value for name, value in found.items() if not (inspect.isclass(value) and issubclass(value, Exception))
    }
    return {
        name: [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default}") for p in parameters]
        for name, value in found.items()
        for parameters in [inspect.signature(value).parameters.values()]
    }


def flags():
    commands = typer.main.get_command(app).commands
    return {name: [f for p in c.params for f in (*p.opts, *p.secondary_opts)] for name, c in commands.items()}


def outcome(arguments):
    Path("old.py").write_text(ROUTER)
    argv, sys.argv = sys.argv, ["capsbench", "run", *f"{COMMON} {arguments} --device cpu --no-mlflow --json".split()]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main()
    sys.argv, record = argv, json.loads(out.getvalue())
    model = capsbench.load(record["run_id"])
    images = torch.rand(1, *record["data"]["image"], generator=torch.Generator().manual_seed(0))
    evidence = record["evidence"]
    numbers = [loss for _, loss in record["loss_curve"]] + model(images).presence[0].tolist()
    numbers += [evidence["presence"], evidence["shuffled_presence"], *evidence["coupling_entropy"]]
    return {
        "run_id": model.record.settings.model_copy(update={"router_fingerprint": None}).run_id,  # as format 2 had it
        "fields": [f"{part}.{name}" for part, value in record.items() if isinstance(value, dict) for name in value],
        "weights": list(model.network.state_dict()),
        "numbers": [round(number, 6) for number in numbers],
    }


RELEASES = {file.stem: json.loads(file.read_text()) for file in Path(__file__).with_name("released").glob("*.json")}
WIDENED = {
    "POSITIONAL_OR_KEYWORD baseline=none": "POSITIONAL_OR_KEYWORD baseline=None",  # each study's own, most often none
    "KEYWORD_ONLY format_version=2": f"KEYWORD_ONLY format_version={FORMAT_VERSION}",
}


@pytest.fixture(params=RELEASES)
def released(request):
    return RELEASES[request.param]


def test_every_call_that_worked_still_binds(released):
    now = signatures()
    for name, parameters in released["signatures"].items():
        parameters = [WIDENED.get(parameter, parameter) for parameter in parameters]
        kept = [parameter for parameter in now[name] if parameter in parameters or "=" not in parameter]
        positional = [parameter for parameter in parameters if parameter.startswith("POSITIONAL")]
        assert kept == parameters and now[name][: len(positional)] == positional, name


def test_every_command_keeps_its_flags(released):
    now = flags()
    assert all(set(old) <= set(now[name]) for name, old in released["flags"].items())


@pytest.mark.parametrize("arguments", RUNS)
def test_a_run_keeps_its_id_its_fields_its_weights_and_its_numbers(arguments):
    now = outcome(arguments)
    for then in (release["runs"][arguments] for release in RELEASES.values()):
        assert (now["run_id"], now["weights"]) == (then["run_id"], then["weights"])
        assert set(then["fields"]) <= set(now["fields"])
        assert now["numbers"] == pytest.approx(then["numbers"], rel=5e-3)


if __name__ == "__main__":
    print(json.dumps({"signatures": signatures(), "flags": flags(), "runs": {run: outcome(run) for run in RUNS}}))
