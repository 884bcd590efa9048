"""From the report to a paper, and to a phone."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from capsbench.records.bench import read_benches
from capsbench.records.results import Results, read_results
from capsbench.report.drawing import COLUMN_INCHES
from capsbench.report.figures import draw_figures
from capsbench.report.folder import write_report
from capsbench.report.formats import to_latex
from capsbench.report.latex import latex_table
from capsbench.report.style import house_style, router_colours
from capsbench.settings.definition import CHOICES

from helpers import NASTY, ROOT, ROUTERS, fake_record, report_of, sample, seeds, train


@pytest.fixture(scope="module")
def report():
    others = [fake_record(name=NASTY), fake_record(name="宠物/")]
    return report_of(Results([*sample(), *others], problems=["<b>broken</b>_record"]))


@pytest.fixture(scope="module")
def folder(report, tmp_path_factory):
    return write_report(report, tmp_path_factory.mktemp("report"), "capsbench reproduce").parent


def accuracy_latex(made):
    return latex_table(report_of(made).tables[0])


def test_numbers_are_aligned_and_only_a_verdict_makes_one_bold():
    clear = accuracy_latex(seeds(0.05, 0, router="none") + seeds(0.95) + seeds(0.9, router="em"))
    assert re.findall(r"(\w+) & \\textbf", clear) == ["dynamic"] and r"none & \hphantom{9}5.00" in clear
    assert r"\label{tab:accuracy-standard}" in clear
    assert "textbf" not in accuracy_latex(seeds(0.9, 0, router="none") + seeds(0.901))
    assert "textbf" not in accuracy_latex([fake_record(0.5, router="none"), fake_record(0.9)])


def test_the_methods_state_every_setting_the_versions_and_the_hardware(cli):
    run = train(router="em", optimiser="sgd", crop=22, capsule_layers=2, hidden_types=3)
    text = " ".join(cli("report", "--section", "methods").out.split())
    unstated = {name for name in CHOICES if f"{name}=" not in text}
    assert (
        unstated - {"backbone_size", "backbone_lr", "scenes", "start_from", "label_column", "exact_labels"}
        == {"router", "dataset", "preset", "seed", "image_size", "epochs", "group", "folds"}
        and "iterations=3" in text
    )
    assert f"torch {run.environment.libraries['torch']}" in text and run.environment.hardware.label in text


def test_the_cost_table_counts_routing_in_its_flops(cli):
    none, dynamic = (train(router=router).metrics.flops for router in ("none", "dynamic"))
    convolutions, votes = 2 * 81 * (16 * 16 * 8 + 4 * 4 * 8 * 16), 2 * 32 * 8 * 10 * 16
    assert none == convolutions + votes and dynamic == none + votes + 4 * votes // 8
    assert "MFLOPs" in cli("report", "--section", "cost").out


def test_figures_are_a_column_wide_with_no_title_and_nothing_clipped(report, capsys):
    with house_style():
        drawn = list(draw_figures(report))
        for name, _, figure in drawn:
            figure.draw_without_rendering()
            box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
            assert width == COLUMN_INCHES and not figure.get_suptitle()
            assert min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.02, name
    kinds = [name.partition("-")[0] for name, _, _ in drawn]
    assert kinds[0] == "differences" and {"throughput", "decoder", "iterations", "max"} <= set(kinds)
    assert capsys.readouterr().err.count("drawn as boxes") <= 1
    assert len(set(colours := router_colours([*ROUTERS, "cnn", "cnn-matched", "mine"]).values())) == len(colours)


@pytest.mark.parametrize("order", [1, -1])
def test_speed_against_depth_comes_from_one_benchmark(order):
    benches, _ = read_benches(ROOT / "results/published")
    (of_depth,) = (bench for bench in benches if "--capsule-layers" in bench.command)
    timed = [m for m in of_depth.measurements if m.router == "dynamic"]
    choices = {"preset": "small", "dataset": "fashion-mnist", "hardware": {"shared": True}}
    runs = [fake_record(capsule_layers=m.size.capsule_layers, **choices) for m in timed]
    report = report_of(Results(runs, benches=benches[::order]))
    (figure,) = (figure for name, _, figure in draw_figures(report) if name == "capsule-layers-small")
    assert figure.axes[1].lines[0].get_ydata() == pytest.approx([128 / m.timings["step"].median for m in timed])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_no_published_table_or_figure_is_shrunk_past_reading_or_overflows_its_page():
    report = report_of(read_results(ROOT / "results/published"))
    lines = [r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"]
    lines.append(r"\renewcommand{\resizebox}[3]{\sbox0{#3}\typeout{WIDTHS \the\wd0 \space\the\linewidth}\usebox0}")
    lines += [rf"{latex_table(table)}\clearpage" for table in report.tables]
    Path("paper.tex").write_text("\n".join([*lines, r"\end{document}"]), encoding="utf-8")
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True, errors="replace"
    ).stdout
    scales = [float(room) / float(width) for width, room in re.findall(r"WIDTHS ([\d.]+)pt ([\d.]+)pt", log)]
    assert len(scales) >= len(report.tables) and min(scales) > 0.8 and "Float too large" not in log
    with house_style():
        drawn = list(draw_figures(report, [next(own for own in report.studies if own.name == "ladder")]))
    assert max(figure.get_figheight() for _, _, figure in drawn) < 7
    assert sum(len(figure.axes) for name, _, figure in drawn if name.startswith("differences")) == 10


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_report_compiles_and_so_does_each_part_in_two_columns(folder):
    parts = [folder / "methods.tex", *folder.glob("tables/*.tex"), *folder.glob("figures/*.tex")]
    lines = [r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\extrafloats{199}\maxdeadcycles=999"]
    lines += [r"\begin{document}\sloppy"]
    lines += [rf"\graphicspath{{{{{folder}/}}}}", *(rf"\input{{{part}}}" for part in parts), r"\end{document}"]
    Path("paper.tex").write_text("\n".join(lines))
    Path("published.tex").write_text(to_latex(report_of(read_results(ROOT / "results/published"))), encoding="utf-8")
    for source in ("published.tex", folder / "report.tex", "paper.tex"):
        done = subprocess.run(["pdflatex", "-halt-on-error", source], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-2000:]
    labels = re.findall(r"newlabel\{(.+?)\}", Path("paper.aux").read_text())  # a long table has several
    assert "Overfull \\hbox" not in done.stdout and len(set(labels)) == len(labels)
    assert {f"{part.parent.name[:3]}:{part.stem}" for part in parts[1:]} <= set(labels)
