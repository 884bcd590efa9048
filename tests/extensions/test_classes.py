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
from capsbench.runs.classes import from_class, is_unwritten

from helpers import ROOT, TINY, train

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
        assert keeps_source or is_unwritten(extension.source)
        return extension.label

    assert label() == label("unused = 1") == label(CELLS[3].replace("votes):", "votes):  # a comment"))
    changes = ["GAIN = 3", CELLS[1].replace("* F", "+ F"), CELLS[3].replace("1.0", "2.0"), "Mine.capturable = False"]
    changes += ["import torch; GAIN = torch.ones(16)", "import torch; GAIN = torch.zeros(16)"]
    assert len({label(), *map(label, changes)}) == 1 + len(changes)


def test_a_class_without_source_trains_here_and_says_why_it_cannot_go_elsewhere():
    kind = notebook(*CELLS, keeps_source=False)["Mine"]
    run = train(router=kind)
    with pytest.raises(capsbench.UserError, match="Put it in a file, or use one job"):
        capsbench.sweep(**TINY, router=kind, jobs=2, mlflow=False)
    given_classes.clear()  # as in another process
    with pytest.raises(capsbench.UserError, match="lived only in the process that defined it"):
        capsbench.load(run.run_id)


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
