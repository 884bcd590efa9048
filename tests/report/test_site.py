"""The report's web pages, in a real browser."""

import re
from itertools import product
from pathlib import Path

import pytest

from capsbench.records.folders import PUBLISHED_DIR
from capsbench.records.results import Results, read_results
from capsbench.records.schema import ProbeResult
from capsbench.report.figures import draw_figures
from capsbench.report.folder import write_report
from capsbench.report.formats import to_markdown
from capsbench.report.style import house_style
from capsbench.report.terminal import overview_lines

from helpers import NASTY, RUNS, browser_page, declared, fake_record, report_of, seeds, store

CUT = "document.documentElement.scrollWidth > innerWidth"


def attacked(made, accuracy):
    for record in made:
        points = [{"strength": 0.1, "measures": {"accuracy": accuracy + record.settings.seed**2 * accuracy / 100}}]
        about = {"unit": "epsilon", "images": 1000, "weights_sha256": "", "environment": record.environment}
        record.probes = [ProbeResult(probe="vote-attack", points=points, **about)]
    return made


def dead_links(file):
    targets = re.findall(r'(?:href|src)="([^"#:]+)["#]', file.read_text(encoding="utf-8"))
    return [target for target in targets if not (file.parent / target).exists()]


@pytest.fixture(scope="module")
def report():
    plans = [declared(name="suite", question="Which is best?", router=["none", "em", "dynamic"])]
    plans.append(declared(name="../odd", question=NASTY, router=["dynamic"], model=["capsnet", "cnn"]))
    plans[0].study.version = 1
    made = attacked(seeds(0.8, 0, router="none"), 0.2) + attacked(seeds(0.9, router="em"), 0.4) + seeds(0.7)
    made += [*seeds(0.95, -1, model="cnn"), fake_record(name=NASTY, preset="quick")]
    return report_of(Results(made, ["<b>broken</b>_record"], plans))


def test_the_answer_comes_first_and_then_each_study_in_a_line(report):
    lines = [
        "routing helps on mnist (n=3). The best router is em, which gains 10 points",
        "Leaderboard, version 1",
        "suite: Which is best? em is better than no routing on mnist, by 10 points. dynamic is worse than no routing",
        "suite: Does any withstand attacks better than no routing? em is better than no routing on mnist at 0.1, by 20",
        "dynamic is worse than cnn on mnist, by 25 points. (n=3)",
    ]
    places = list(map(to_markdown(report).index, lines))
    assert places == sorted(places)
    assert lines[0] in " ".join(" ".join(overview_lines(report)).split())
    (with_cnn,) = (t for t in report.tables if t.name.startswith("accuracy") and t.study.name == "../odd")
    assert with_cnn.columns[0] == "Router or control"


def test_captions_promise_only_what_is_drawn_and_no_ticks_collide(report):
    with house_style():
        drawn = list(draw_figures(report))
        for name, _, figure in drawn:
            figure.draw_without_rendering()
            for axes in figure.axes:
                boxes = [label.get_window_extent() for label in axes.get_xticklabels() if not label.get_rotation()]
                assert all(box.count_overlaps(boxes) <= 1 for box in boxes), name
    captions = {name.partition("-study-")[0]: caption for name, caption, _ in reversed(drawn)}
    assert "One attack may fail" in captions["probe-vote-attack-1000"]
    assert "95% interval" in captions["differences"] and "one run each" in drawn[-1].caption


def test_a_figure_of_differences_draws_each_comparison_under_its_control(report):
    plan = declared(
        name="shared",
        router=["none", "em"],
        shared_weights=[False, True],
        comparisons=["each vs none", "each vs shared_weights=false"],
    )
    arms = product(["none", "em"], [{}, {"shared_weights": True}])
    made = [record for router, options in arms for record in seeds(0.8, router=router, options=options)]
    mixed = report_of(Results(made, plans=[plan]))
    with house_style():
        one, several = (next(d for d in draw_figures(r) if d.name.startswith("differences")) for r in (report, mixed))
    assert "over no routing" in one.caption
    panels = {" ".join(axes.get_title("left").split()): len(axes.get_yticklabels()) for axes in several.figure.axes}
    assert panels == {
        "mnist, over shared_weights=false": 2,
        "mnist, over no routing": 1,
        "mnist, over no routing (shared_weights=true)": 1,
    }


def test_no_command_on_a_page_names_a_file_of_the_users(cli):
    cli("new-router", "mine")
    store(seeds(0.8, 0, router="none") + seeds(0.9, router="mine.py"))
    cli("report", "--results-dir", RUNS.resolve(), "--out", "site")
    page = Path("site/index.html").read_text(encoding="utf-8")
    assert f"capsbench reproduce {fake_record(router='mine.py').run_id} --trust-source" in page
    assert "mine.py" not in page and str(Path.cwd()) not in page


@pytest.mark.slow
def test_a_reader_goes_from_a_question_to_the_runs_behind_a_number(report, capsys):
    index = write_report(report, Path("site"), "capsbench reproduce").resolve()
    assert "drawing the figures" in capsys.readouterr().err and {path.name for path in Path().iterdir()} == {"site"}
    assert [target for file in index.parent.glob("*.html") for target in dead_links(file)] == []
    with browser_page() as page:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(index.as_uri())
        assert "routing helps on mnist" in page.inner_text("h1 + p") and "EM routing (Hinton" in page.inner_text("dl")
        assert page.get_by_role("link", name=NASTY).bounding_box()["y"] < 900 and not page.locator("i, b").count()
        assert page.locator("table").count() == 1 and "<b>broken</b>" in page.inner_text(".problems")
        page.get_by_role("button", name="+10.03").click()
        assert page.locator("dialog h3").all_text_contents() == [f"{r} on mnist, standard" for r in ("em", "none")]
        page.keyboard.press("Escape")
        page.get_by_role("link", name="withstand attacks").click()
        assert page.locator("table:visible").count() == 3 and page.locator("details[open]").count() == 1
        page.get_by_role("button", name="40.7 ± 0.8 (n=3)").click()
        assert page.inner_text("#seeds") == "seed 0: 40, seed 1: 40.4, seed 2: 41.6"
        assert f"capsbench reproduce {fake_record(router='em').run_id}" in page.inner_text("dialog")
        page.get_by_role("button", name="Copy").first.click()
        page.get_by_role("button", name="Copied").wait_for()
        command = "capsbench matrix --router em --dataset mnist --preset standard --seed 0,1,2"
        assert page.evaluate("navigator.clipboard.readText()") == command
        page.keyboard.press("Escape")
        assert not page.locator("dialog").is_visible()
        page.get_by_role("link", name="Exploratory runs").click()
        assert page.get_by_role("columnheader", name=NASTY).count()


@pytest.mark.slow
def test_no_published_page_is_cut_off_repeats_a_heading_or_links_to_nothing(monkeypatch):
    monkeypatch.setattr("capsbench.report.folder.draw_figures", lambda *_: [])  # they take minutes
    index = write_report(report_of(read_results(PUBLISHED_DIR)), Path("site"), "capsbench reproduce").resolve()
    assert [target for file in index.parent.glob("*.html") for target in dead_links(file)] == []
    with browser_page() as page:
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        for file in index.parent.glob("*.html"):
            page.goto(file.as_uri())
            headings = page.locator("h1, h2, h3").all_text_contents()
            assert file.stem == "exploratory-runs" or len(set(headings)) == len(headings), file
            assert all(page.locator("th").all_text_contents()), file
            page.set_viewport_size({"width": 375, "height": 900})
            assert page.evaluate("document.documentElement.scrollHeight") < 20_000, file
            page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
            for width in (1400, 820, 375):
                page.set_viewport_size({"width": width, "height": 900})
                page.wait_for_function(f"!({CUT})", timeout=5000)
