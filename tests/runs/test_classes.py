"""Classes from a notebook, a script or an import."""

import linecache
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import capsbench
from capsbench.extensions.finding import Extension, find
from capsbench.extensions.loading import given_classes, load_class
from capsbench.records.results import read_results
from capsbench.runs.classes import from_class, is_unwritten
from capsbench.verdicts.studies import judge_studies

from helpers import ROOT, RUNS, TINY, train

CELLS = [
    "import torch.nn.functional as F\nfrom math import sqrt as root\nfrom pydantic import Field\n"
    "import capsbench as cb",
    "GAIN = 2\nunused = object()\ndef sharpen(x):\n    return GAIN * F.softplus(x) / root(2)",
    "class Base(cb.Router):\n    def start(self, votes):\n        return cb.squash(votes.uniform())",
    "class Mine(Base):\n    class Options(cb.Router.Options):\n        scale: float = Field(1.0, gt=0)\n"
    "    def route(self, votes):\n"
    "        return cb.Capsules.from_pose(cb.squash(votes.agree(sharpen(self.start(votes)))))",
]


def notebook(*cells, keeps_source=True):
    """As IPython runs cells: each under a name of its own, in the line cache alone."""
    scope = {"__name__": "__main__"}
    for cell in cells:
        name = f"<cell {len(linecache.cache)} {keeps_source}>"
        if keeps_source:
            linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
        exec(compile(cell, name, "exec"), scope)
    return scope


def as_router(kind):
    return from_class("router", kind, capsbench.Router)


def test_a_class_is_written_out_with_all_that_it_needs_and_nothing_else():
    scope = notebook(*CELLS)
    run = train(router=scope["Mine"])
    assert "GAIN = 2" in run.settings.router_source and "unused" not in run.settings.router_source
    images = torch.rand(2, 1, 24, 24)
    live = capsbench.load(run.run_id)
    scope["GAIN"] = 50  # the record's source serves once the class is no longer what it was
    written = capsbench.load(run.run_id)
    assert type(live.network.router) is scope["Mine"] is not type(written.network.router)
    scope["GAIN"] = 2
    assert torch.equal(live(images).presence, written(images).presence)


@pytest.mark.parametrize("keeps_source", [True, False])
def test_its_identity_follows_what_it_does(keeps_source):
    def label(*more):
        extension = as_router(notebook(*CELLS, *more, keeps_source=keeps_source)["Mine"])
        assert keeps_source or "pickle" in extension.source
        return extension.label

    assert label() == label("unused = 1") == label(CELLS[3].replace("votes):", "votes):  # a comment"))
    changes = ["GAIN = 3", CELLS[1].replace("* F", "+ F"), CELLS[3].replace("1.0", "2.0"), "Mine.capturable = False"]
    changes += ["import torch; GAIN = torch.ones(16)", "import torch; GAIN = torch.zeros(16)"]
    assert len({label(), *map(label, changes)}) == 1 + len(changes)


def test_a_class_without_source_is_pickled_and_loads_in_another_process():
    scope = notebook(*CELLS, keeps_source=False)
    run, images = train(router=scope["Mine"]), torch.rand(2, 1, 24, 24)
    live = capsbench.load(run.run_id)(images).presence
    given_classes.clear()  # as in another process
    scope["GAIN"] = 50
    assert torch.equal(capsbench.load(run.run_id)(images).presence, live)
    assert scope["Mine"].route.__globals__ is scope  # loading left the user's own class alone


def test_a_class_that_cannot_be_stored_trains_here_afresh_and_says_why_it_cannot_go_elsewhere(capsys):
    kind = notebook(*CELLS, "import threading\nMine.lock = threading.Lock()")["Mine"]
    run = train(router=kind)
    assert "no earlier run of it is used" in " ".join(capsys.readouterr().err.split())
    assert is_unwritten(run.settings.router_source) and train(router=kind).run_id != run.run_id
    with pytest.raises(capsbench.UserError, match="Put it in a file, or use one job"):
        capsbench.sweep(**TINY, router=kind, jobs=2, mlflow=False)
    given_classes.clear()  # as in another process
    with pytest.raises(capsbench.UserError, match="lived only in the process that defined it"):
        capsbench.load(run.run_id)


READS = """
import functools, torch, types
import capsbench as cb
{}
class Mine(cb.Router):
    def route(self, votes):
        return cb.Capsules.from_pose(cb.squash(helper(votes.uniform())))
"""
WRAPPER = """
def times(f):
    @functools.wraps(f)
    def wrapper(x):
        return {0} * f(x)
    return wrapper
"""
HELPERS = {
    "object": "class Config: pass\ncfg = Config()\ncfg.gain = {}\nhelper = lambda x: cfg.gain * x",
    "namespace": "cfg = types.SimpleNamespace(gain={})\ndef helper(x): return cfg.gain * x",
    "layer": "helper = torch.nn.Linear(16, 16)\nhelper.weight.data.fill_({}), helper.bias.data.zero_()",
    "cached": "@functools.cache\ndef gain(): return {}\ndef helper(x): return gain() * x",
    "partial": "def scaled(gain, x): return gain * x\nhelper = functools.partial(scaled, {})",
    "default": "def helper(x, gain=1): return gain * x\nhelper.__defaults__ = ({},)",
    "jump": "def helper(x):\n    if x.dim() == 9:\n        x = x + 1\n    {1}x = 2 * x\n    return x",
    "decorated": WRAPPER + "@times\ndef helper(x): return x",
    "wrapped": WRAPPER + "def helper(x): return x\nhelper = times(helper)",
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_another_router_is_another_run_and_what_is_stored_is_what_ran(helper):
    def pose(kind):
        torch.manual_seed(0)
        return kind(capsbench.Shape(4, 3, 8, 16), kind.Options())(torch.ones(1, 4, 8)).pose

    kinds = [notebook(READS.format(helper.format(*values)))["Mine"] for values in ((2, ""), (30, "    "), (2, ""))]
    first, edited, again = extensions = list(map(as_router, kinds))
    assert first.label == again.label != edited.label
    given_classes.clear()
    for kind, extension in zip(kinds, extensions, strict=True):
        assert torch.equal(pose(load_class(extension, capsbench.Router)), pose(kind))


def test_two_routers_of_one_name_both_count():
    twins = [notebook(*CELLS, f"GAIN = {gain}")["Mine"] for gain in (1, 9)]
    capsbench.sweep(**TINY, test_limit=20, router=["none", *twins], seeds=1, tune=False, mlflow=False)
    (study,) = judge_studies(read_results(RUNS))
    assert [(c.family, "older" in c.arm.label) for c in study.comparisons] == [(2, False)] * 2


def test_an_imported_class_is_the_run_of_its_file_until_the_file_changes(monkeypatch):
    Path("own_sinkhorn.py").write_text(source := (ROOT / "examples/sinkhorn.py").read_text())
    monkeypatch.syspath_prepend(Path.cwd())
    kind = import_module("own_sinkhorn").Sinkhorn
    assert as_router(kind) == find("router", "own_sinkhorn.py")
    Path("own_sinkhorn.py").write_text(source.replace("/ temperature", "* temperature"))
    linecache.checkcache()
    assert load_class(as_router(kind), capsbench.Router) is kind and "* temp" not in as_router(kind).source
    del sys.modules["own_sinkhorn"]


def test_a_built_in_class_is_its_name():
    assert as_router(import_module("capsbench.variants.em").EM) == Extension("router", "em")
