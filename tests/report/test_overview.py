"""Whether routing helps, in the words that lead the site and the terminal."""

import pytest

from capsbench.records.results import Results

from helpers import declared, report_of, seeds, store, tables_of

ROUTERS = ["none", "em", "dynamic", "static"]


def field(accuracies, speeds=(1000, 250, 500, 1000), **choices):
    made = []
    for router, accuracy, speed, wobble in zip(ROUTERS, accuracies, speeds, (0, 1, -1, 0), strict=True):
        made += seeds(accuracy, wobble, router=router, **choices)
        for record in made[-3:]:
            record.metrics.train_images_per_second = speed
    return made


def overview(made, *plans, **view):
    return " ".join(report_of(Results(made, plans=list(plans)), **view).overview)


def test_it_says_where_routing_helps_which_router_to_take_and_at_what_cost():
    made = field([0.8, 0.901, 0.9, 0.8], dataset="cifar10") + field([0.9, 0.9, 0.9, 0.95], dataset="digits")
    plan = declared(name="mine", router=ROUTERS, dataset=["cifar10", "digits"])
    assert overview(made, plan) == (
        "On single images, with the full-size network, routing helps on cifar10, but is not shown to help on digits "
        "(n=3). The best router is em, which gains 10 points, at 4.0× the step time. It is not shown to beat dynamic, "
        "at 2.0×. The control static, which does not route, scores above every router on digits. These runs are "
        "untuned, so other learning rates may change this."
    )
    assert overview(made, plan, routers=["dynamic"]) == overview(made, plan)
    first, second = tables_of(Results(made, plans=[plan]))["leaders"]
    assert first[:4] + first[5:] == [
        *("cifar10", "full-size", "yes", "em, of 2", "4.0×", "dynamic", "static, +0.00", "mine (n=3)")
    ]
    assert second[2] == "not shown"


def test_a_gain_of_a_control_is_not_credited_to_routing():
    assert "no router is shown to beat the no-routing baseline on mnist" in overview(field([0.8, 0.8, 0.8, 0.9]))


@pytest.mark.parametrize(("fair", "other"), [(0.9, 0.8), (0.8, 0.9)])
def test_the_fairest_study_speaks_whatever_it_found(fair, other):
    made = field([0.8, fair, 0.7, 0.8]) + field([0.8, other, 0.7, 0.8], read_out="fixed")
    plans = declared(name="old", router=ROUTERS, read_out="fixed"), declared(name="new", router=ROUTERS)
    assert ("routing helps" in overview(made, *plans)) == (fair > other)
    assert [row[-1] for row in tables_of(Results(made, plans=list(plans)))["leaders"]] == ["new (n=3)"]


def test_a_gain_under_the_fixed_read_out_is_not_called_routings():
    text = overview(field([0.8, 0.9, 0.8, 0.8], read_out="fixed"))
    assert "routing helps" not in text and "a gain need not be routing's" in text


def test_no_router_is_advised_while_a_rival_lacks_seeds():
    made = field([0.8, 0.9, 0.99, 0.8])
    del made[6]
    text = overview(made, declared(router=ROUTERS))
    assert "routing helps" in text and "best router" not in text


def test_a_claim_has_one_line_from_the_study_nearest_to_the_paper():
    made = seeds(0.9, 0, router="none") + seeds(0.95) + seeds(0.9, 0, router="none", preset="small")
    made += seeds(0.8, preset="small")
    plans = [declared(name=p, router=ROUTERS[::2], preset=p, claims=["three-passes"]) for p in ("small", "standard")]
    tested, *others = tables_of(Results(made, plans=plans))["conclusions"]
    assert tested[3:5] == ["supported", "contradicted in small"]
    assert [row[3] for row in others] == ["untested: no study here lists it"] * 5
    assert "1 is supported (three passes beat one, though a smaller study finds the opposite)" in overview(made, *plans)
    assert {row[3] for row in tables_of(made)["claims"][:2]} == {
        "untested: no run here is on mnist at the preset paper"
    }


def test_four_routers_on_four_data_sets_fit_one_screen(cli):
    datasets = ("mnist", "affnist-synth", "fashion-mnist", "cifar10")
    store([record for dataset in datasets for record in field([0.8, 0.9, 0.85, 0.8], dataset=dataset)])
    result = cli("report")
    assert len((result.out + result.err).splitlines()) <= 24
    assert "routing helps on all 4 data sets (n=3). The best router is em" in " ".join(result.out.split())


def test_the_published_report_opens_on_its_answer(cli):
    lines = cli("report", "--published").out.splitlines()
    assert lines[0] == "Does routing help?" and len(lines) <= 40 and "conclusions of the papers" in " ".join(lines)
