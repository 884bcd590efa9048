"""Installed outside the checkout. The dependencies are borrowed from this environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from capsbench import __version__
from capsbench.kernels.backends import FASTEST

from helpers import ROOT, records, tiny


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def python():
    """Of a new environment, beside a copy of the checkout."""
    left_out = shutil.ignore_patterns(".*", "results", "build", "*.egg-info", "__pycache__", "*.so")
    shutil.copytree(ROOT, "checkout", ignore=left_out)
    shutil.copytree(ROOT / "results/published", "checkout/results/published")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    return Path("venv/bin/python").absolute()


def borrow_dependencies():
    site = next(Path("venv/lib").glob("*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return site


def follow_the_readme():
    """Its runs are cut short, and CIFAR-10 is not fetched. Installing and the UI have their own tests."""
    environment = os.environ | {"PATH": f"{Path('venv/bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), flags=re.DOTALL)
    shutil.copy(ROOT / "examples/seven.png", "digit.png")
    lines = [line.partition("#")[0] for language, code in blocks if language == "bash" for line in code.splitlines()]
    for line in (line for line in lines if line.startswith("capsbench") and line.split()[1] != "ui"):
        shorter = " --max-steps 8 --test-limit 50 --no-mlflow" if line.split()[1] in ("run", "matrix") else ""
        shorter += " --no-tune" if line.split()[1] == "matrix" else ""
        run("bash", "-c", line.replace("cifar10", "digits") + shorter, env=environment)
    (code,) = (code for language, code in blocks if language == "python")
    run("venv/bin/python", "-c", code.replace("seeds=3", "seeds=3, max_steps=4, tune=False, mlflow=False"))


@pytest.mark.parametrize("origin", ["wheel", "git", "no compiler"])
@pytest.mark.slow
def test_an_installed_copy_runs_also_when_a_checkout_shadows_it(origin, python):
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
    compiler = {"CC": "absent-cc"} if origin == "no compiler" else {}
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, env=os.environ | compiler)
    site = borrow_dependencies()

    assert not (site / "variants").exists() and (site / "capsbench/variants/em.py").exists()
    if origin == "wheel":
        follow_the_readme()
        assert Path("report/routing-explorer.html").exists() and (site / "capsbench/tracking/front.html").exists()
        both = run("venv/bin/capsbench", "report", "--published", "--section", "accuracy")
        assert "parts" in both and "fashion-mnist" in both
        assert {(r.environment.code["version"], *r.execution.kernels) for r in records()} == {(__version__, FASTEST)}
    elif origin == "no compiler":
        for command in (
            ["run", *tiny()],
            ["matrix", *tiny(router="none,em", tune=False), "--seeds", "1", "--jobs", "2"],
        ):
            done = subprocess.run(["venv/bin/capsbench", *command, "--no-mlflow"], capture_output=True, text=True)
            assert done.returncode == 0 and done.stderr.count("kernels are not built") == 1, done.stderr
        assert [record.execution.kernels for record in records()] == [["torch"]] * 3
    else:
        record = json.loads(run("venv/bin/capsbench", "run", *tiny(), "--no-mlflow", "--json"))
        assert record["execution"]["kernels"] == [FASTEST]
        assert "test accuracy" in run(python, "cli.py", "run", *tiny(), "--no-mlflow", cwd="checkout")


@pytest.mark.slow
def test_the_notebook_installs_capsbench_and_reaches_a_verdict_and_pictures(cli, python, monkeypatch):
    import nbformat
    from nbclient import execute

    site = borrow_dependencies()
    monkeypatch.setenv("PIP_NO_DEPS", "1"), monkeypatch.setenv("JUPYTER_PATH", str(Path("jupyter").absolute()))
    run(python, "-m", "ipykernel", "install", "--prefix", "prefix", "--name", "new")
    Path("prefix/share/jupyter").rename("jupyter")
    notebook = nbformat.read(ROOT / "examples/new_router.ipynb", 4)
    *_, verdicts, _, plot, _, pictures = cells = execute(
        notebook, "checkout/examples", kernel_name="new", timeout=900
    ).cells
    assert (site / "capsbench/variants/em.py").exists()
    assert "Attract@" in (text := verdicts.outputs[-1].data["text/plain"]) and "no verdict" not in text
    assert ["image/png" in out.get("data", {}) for out in [plot.outputs[-1], *pictures.outputs[-4:]]] == [True] * 5
    assert "Warning" not in str([cell.get("outputs") for cell in cells[3:]])
    folder = "checkout/examples/results/runs"
    record = next(record for record in records(folder) if record.settings.router == "Attract")
    assert "identical" in cli("reproduce", record.run_id, "--results-dir", folder).out  # from the record's source
