from pathlib import Path

import pytest

from capsbench.errors import UserError
from capsbench.records.identity import RunIndex
from capsbench.records.plans import planned_runs
from capsbench.runs.resolve import resolve
from capsbench.settings.definition import Settings
from capsbench.settings.study import declare, shipped_studies
from capsbench.studies.planning import plan_study

STUDY = """# Étude
router = ["none", "dynamic"]
preset = "Quick"
dataset = "digits"
seeds = 2
recon-weight = [0, 1e-2]
[options]
iterations = [1, 3]
"""


def cells(study, **overrides):
    plan = plan_study(declare(study, overrides), bf16=False)
    for row in plan.rows:
        row.settings = row.settings.model_copy(update={"data_hash": row.settings.dataset})
    planned = planned_runs(plan.rows, RunIndex([]))
    return planned.seeds + planned.waiting


def test_a_name_hashes_what_shapes_the_numbers_and_nothing_else():
    plain = resolve({}).run_id
    assert resolve({"router": "Dynamic", "lr": 1e-3, "options.iterations": "3", "epochs": 30}).run_id == plain
    assert Settings(data_path="/elsewhere", dataset="renamed", read_out="learned").run_id == plain
    assert len({plain, resolve({}, bf16=True).run_id, Settings(data_hash="other", read_out="learned").run_id}) == 3
    assert resolve({"path": "plain"}, bf16=True).precision == "float32"

    class Later(Settings):
        added: int = 7

    assert Later().run_id == Settings().run_id != Later(added=8).run_id


def test_epochs_replace_a_presets_steps_and_max_steps_caps_them():
    assert resolve({"preset": "quick", "epochs": 2}).max_steps is None
    assert (resolve({"max_steps": 9}).epochs, resolve({"dataset": "affnist-synth"}).epochs) == (30, 10)


def test_the_shipped_studies():
    sizes = {"affine": 80, "depth": 36, "iterations": 135, "learning-rate": 48, "main": 80, "main-offline": 80}
    sizes |= {
        "small": 80,
        "demo": 12,
        "pretrained": 255,
        "mission": 105,
        "decoder": 160,
        "children": 120,
        "full": 66,
        "full-reconstruction": 12,
        "ladder": 500,
        "leaderboard": 270,
        "passes": 80,
        "small-multimnist": 25,
        "small-shared-weights": 27,
        "small-controls": 40,
        "small-reconstruction": 40,
        "small-starting-weights": 9,
    }
    assert {name: len(cells(name)) for name in shipped_studies()} == sizes | {"reconstruction": 80, "table1": 12}


def test_seeds_go_outermost_and_like_cells_run_once():
    Path("study.toml").write_text(STUDY)
    assert [cell.seed for cell in cells("study.toml")] == [0] * 6 + [1] * 6
    assert len(cells("study.toml", seed=[7], model=["capsnet", "cnn"], decoder=["masked", "unmasked"])) == 3 * 3 + 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_saved_on_windows(encoding):
    Path("clean.toml").write_text(STUDY)
    Path("windows.toml").write_bytes(STUDY.replace("\n", "\r\n").encode(encoding))
    assert cells("windows.toml") == cells("clean.toml")


def test_paths_in_a_study_start_from_its_file(cli):
    cli("new-router", "lab/routers/mine")
    Path("lab/study.toml").write_text("router = 'routers\\mine.py'\ndataset = 'digits'\nseeds = 1")
    assert cells("lab/study.toml")[0].router_path == str(Path("lab/routers/mine.py").resolve())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ruoter = 'em'", "Unknown key 'ruoter'. Did you mean 'router'"),
        ("lr = 'fast'", "lr cannot be 'fast'"),
        ("epochs = true", "epochs cannot be True"),
        ("epochs = [1, 2.5]", "epochs cannot be 2.5"),
        ("seeds = 'five'", "seeds cannot be 'five'"),
        ("router = []", "the axis router is empty"),
        ("max_steps = 1\nmax-steps = 2", "given twice"),
        ("router = 'none'\niterations = [1, 2]", "no option 'iterations'"),
        ("[options]\nitertions = 2", "no option 'itertions'"),
        ("iterations = 'many'", "iterations cannot be 'many'"),
        ("[grid]\nlr = 1", r"\[\[grid\]\]"),
        ("seeds = 1\nlr = ", "line 2|end of document"),
        ("", "empty"),
        ("tune = 'yes'", "give true or false"),
        ("tune = true\nlr = 0.1", "Tuning chooses lr"),
        ("tune = true\nseeds = [1000003]", "kept for tuning"),
        ("tune_on = { dataset = 'mnist' }\nlr = 0.1", "Tuning chooses lr"),
        ("tune = true\ntune_on = { dataset = ['mnist', 'digits'] }", "one value for each"),
        ("tune = true\ntune_on = 'mnist'", "one value for each"),
        ("margin = 0", "margin cannot be 0"),
        ("margin = '1'", "margin cannot be '1'"),
        ("baseline = 'vb'", "no runs for the comparison 'each vs vb'. Its routers are none, dynamic"),
        ("comparisons = ['em, none']", "two sides such as"),
        ("comparisons = 'em vs lr=7'", "no runs for the comparison"),
        ("claims = ['fame']", "Unknown claim 'fame'"),
        ("[[grid]]\nquestion = 'Why?'", "above the first"),
        ("seeds = 7000", "112,000 cells, and the limit is 100,000"),
        ("seeds = 1_000_000_000_000", "at most 100,000 cells"),
    ],
)
def test_what_is_wrong_with_a_study_is_named(text, message):
    Path("study.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        cells("study.toml")
