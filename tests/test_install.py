"""Installed outside the checkout. The dependencies are borrowed from this environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from capsbench.kernels.backends import FASTEST

from helpers import ROOT, records, tiny


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git", "no compiler"])
@pytest.mark.slow
def test_an_installed_copy_runs_also_when_a_checkout_shadows_it(origin):
    shutil.copytree(
        ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "results", "build", "*.egg-info", "__pycache__", "*.so")
    )
    shutil.copytree(ROOT / "results/published", "checkout/results/published")
    if origin == "wheel":
        run(sys.executable, "-m", "build", "checkout", "--outdir", "dist")  # by way of the sdist
        target = next(Path("dist").glob("*.whl"))
    elif origin == "no compiler":
        target = "./checkout"
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *command, cwd="checkout")
        target = f"git+{Path('checkout').resolve().as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, site = Path("venv/bin/python").absolute(), next(Path("venv/lib").glob("*/site-packages"))
    compiler = {"CC": "absent-cc"} if origin == "no compiler" else {}
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, env=os.environ | compiler)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert not (site / "variants").exists() and (site / "capsbench/variants/em.py").exists()
    if origin == "wheel":
        run("venv/bin/capsbench", "new-router", "mine")
        run("venv/bin/capsbench", "matrix", *tiny(router="em,mine.py"), "--seeds", 1, "--no-mlflow")
        run("venv/bin/capsbench", "report", "--out", "report")
        assert "mine@" in Path("report/study-ad-hoc.html").read_text()
        assert (
            "mine@" in (both := run("venv/bin/capsbench", "report", "--published", "--section", "accuracy"))
            and "fashion-mnist" in both
        )
        assert [record.execution.kernels for record in records()] == [[FASTEST]] * 2
    elif origin == "no compiler":
        for command in (["run", *tiny()], ["matrix", *tiny(router="none,em"), "--seeds", "1", "--jobs", "2"]):
            done = subprocess.run(["venv/bin/capsbench", *command, "--no-mlflow"], capture_output=True, text=True)
            assert done.returncode == 0 and done.stderr.count("kernels are not built") == 1, done.stderr
        assert [record.execution.kernels for record in records()] == [["torch"]] * 3
    else:
        record = json.loads(run("venv/bin/capsbench", "run", *tiny(), "--no-mlflow", "--json"))
        assert record["execution"]["kernels"] == [FASTEST]
        assert "test accuracy" in run(python, "cli.py", "run", *tiny(), "--no-mlflow", cwd="checkout")
