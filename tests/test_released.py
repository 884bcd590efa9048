"""The runs of each release. A file in `released/` is what this one printed, when it was run on that commit."""

import contextlib
import io
import json
import sys
from pathlib import Path

import pytest
import torch

import capsbench
from capsbench.cli import main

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


@pytest.mark.parametrize("arguments", RUNS)
def test_a_run_keeps_its_id_its_fields_its_weights_and_its_numbers(arguments):
    now = outcome(arguments)
    for then in (release[arguments] for release in RELEASES.values()):
        assert (now["run_id"], now["weights"]) == (then["run_id"], then["weights"])
        assert set(then["fields"]) <= set(now["fields"])
        assert now["numbers"] == pytest.approx(then["numbers"], rel=5e-3)


if __name__ == "__main__":
    print(json.dumps({run: outcome(run) for run in RUNS}))
