"""A user's router: as a file or an entry point, through every command, and under `check`."""

import json
import shutil
from pathlib import Path

import pytest

import capsbench
from capsbench import conformance
from capsbench.extensions.finding import find, installed
from capsbench.extensions.fingerprint import fingerprint

from helpers import ROUTERS, SINKHORN, records, tiny

BROKEN = """
import torch
from capsbench import Capsules, Router, squash

class Broken(Router):
    class Options(Router.Options):
        {options}
    def route(self, votes):
        s = votes.uniform()
        {body}
"""
FAULTS = {
    "shapes": "return Capsules.from_pose(squash(s).squeeze())",
    "presence_range": "return Capsules.from_pose(s)",
    "batch_independence": "return Capsules.from_pose(squash(votes.agree(s.mean(0, keepdim=True))))",
    "batch_independence ": "self.q = getattr(self, 'q', 0) + 1; return Capsules.from_pose(squash(s * self.q))",
    "finite": "n = s.square().sum(-1, keepdim=True); return Capsules.from_pose(s / n.sqrt() * n / (1 + n))",
    "gradients": "return Capsules.from_pose(squash(votes.agree(squash(s).detach())))",
    "couplings": "v = votes.dense(); return Capsules.from_pose(squash((v.sum(3, True).softmax(dim=1) * v).sum(1)))",
    "couplings ": "return Capsules.from_pose(squash(votes.weighted(votes.dense().sum(3).sigmoid())))",
    "paths_agree": "votes.dense().mul_(2); return Capsules.from_pose(squash(votes.agree(s)))",
    "padding": "return Capsules.from_pose(squash(s / len(votes.u[0])))\n    takes_mask = True",
    "options_matter": "return Capsules.from_pose(squash(s))",
    "overfits": "return Capsules(s, (0 * s.sum(2)).sigmoid())",
}


@pytest.mark.parametrize("name", ROUTERS)
def test_every_built_in_router_passes_check(cli, name):
    """Each also learns 52 images of 26 classes."""
    out = cli("check", name).out
    assert "FAIL" not in out and out.count("ok  ") >= 8


@pytest.mark.parametrize("passes", [1, 2])
def test_fault_11_em_overfits_with_fewer_passes(passes):
    conformance.overfits(conformance.Subject(find("router", "em"), {"iterations": passes}))


@pytest.mark.parametrize("fault", FAULTS)
def test_check_explains_each_fault(cli, monkeypatch, fault):
    check = getattr(conformance, fault.strip())
    Path("broken.py").write_text(BROKEN.format(options="routings: int = 3", body=FAULTS[fault]))
    monkeypatch.setattr(conformance, "CHECKS", [check])
    title, reason = cli("check", "broken.py", code=1).out.split("\n", 1)
    assert title == f"FAIL  {check.__doc__}" and "raised" not in reason


DROPOUT = "return Capsules.from_pose(squash(torch.dropout(s, {rate}, self.training)))"


@pytest.mark.parametrize(
    ("options", "body", "code"),
    [
        ("routings: int = 3", DROPOUT.format(rate=0.5), 1),
        ("mode: __import__('typing').Literal['a', 'b'] = 'a'", DROPOUT.format(rate=0.5), 1),
        ("rate: float = 0.5", DROPOUT.format(rate="self.options.rate"), 0),
        ("cost: float = 1", f"self.add_loss(self.options.cost * s); {DROPOUT.format(rate=0.5)}", 0),
    ],
)
def test_check_tells_an_ignored_option_from_dropout(cli, monkeypatch, options, body, code):
    Path("broken.py").write_text(BROKEN.format(options=options, body=body))
    monkeypatch.setattr(conformance, "CHECKS", [conformance.options_matter])
    assert ("is accepted" in cli("check", "broken.py", code=code).out) == code


def test_check_holds_a_router_to_the_normalisation_that_it_declares(cli, monkeypatch):
    assert "n/a" not in cli("check", SINKHORN).out
    monkeypatch.setattr(conformance, "CHECKS", [conformance.couplings])
    for change, code, said in (
        (('"children"', '"parents"'), 1, "set normalised_over"),
        (("(2).log_softmax(1)", "(2)"), 1, "sum to"),
        (('"children"', "None"), 0, "a way of its own"),
    ):
        Path("mine.py").write_text(Path(SINKHORN).read_text().replace(*change))
        assert said in cli("check", "mine.py", code=code).out


def test_a_new_router_works_from_check_to_report(cli):
    cli("new-router", "my_router")
    assert "FAIL" not in cli("check", "my_router.py").out
    cli("run", *tiny(router="my_router.py"), "--option", "sharpness=4", "--no-mlflow")
    (first,) = records()
    source = Path("my_router.py").read_text()
    assert first.settings.router_source == source and first.router_options["sharpness"] == 4

    Path("my_router.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    assert "already done" in cli("run", *tiny(router="my_router.py"), "-o", "sharpness=4.0", "--no-mlflow").err
    Path("my_router.py").write_text(source.replace("* pose", "* pose / 2"))
    edited = json.loads(cli("run", *tiny(router="my_router.py"), "-o", "sharpness=4", "--no-mlflow", "--json").out)
    assert edited["run_id"] != first.run_id and edited["router_sha256"] != first.router_sha256

    now, before = (f"my_router@{fingerprint(text)[:6]}" for text in (edited["settings"]["router_source"], source))
    assert now in (both := cli("report", "--format", "csv").out) and f"{before} (older version) (sharpness=4)" in both
    assert before not in cli("report", "--router", "my_router.py").out
    assert "identical" in cli("reproduce", first.run_id).out  # from the record's source, not the edited file

    shutil.rmtree("cache")  # as if the record came from someone else
    assert "--trust-source" in cli("reproduce", first.run_id, code=1).err
    assert capsbench.load(first.run_id, trust_source=True).classes == list("0123456789")


def test_new_router_overwrites_nothing(cli):
    Path("mine.py").write_text("precious")
    assert "exists" in cli("new-router", "mine", code=1).err
    assert Path("mine.py").read_text() == "precious"
    assert "built-in" in cli("new-router", "em", code=1).err


def test_an_installed_router_is_found_by_its_entry_point(cli, monkeypatch, request):
    cli("new-router", "site/lab_routers.py")
    Path("site/lab-1.dist-info").mkdir()
    Path("site/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    Path("site/lab-1.dist-info/entry_points.txt").write_text("[capsbench.routers]\nsharp = lab_routers:MyRouter\n")
    monkeypatch.syspath_prepend(Path("site").resolve())
    installed.cache_clear()
    request.addfinalizer(installed.cache_clear)
    cli("run", *tiny(router="sharp"), "--no-mlflow")
    assert "class MyRouter" in records()[0].settings.router_source
    assert "sharp@" in cli("report", "--router", "sharp").out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "SyntaxError"),
        ("\nimport absent_module", "at line 2"),
        ("x = 1", "one subclass of capsbench.Router"),
    ],
)
def test_a_router_file_that_does_not_load_gets_one_message(cli, source, message):
    Path("bad.py").write_text(source)
    assert message in cli("run", *tiny(router="bad.py"), code=1).err
