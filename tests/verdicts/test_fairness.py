"""No bad run, lost run or late change of plan flatters a router."""

import base64
from datetime import UTC, datetime
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capsbench.records.plans import save_plan
from capsbench.records.results import Results
from capsbench.report.answers import answer, answers, supported
from capsbench.report.formats import to_latex
from capsbench.verdicts.boards import boards
from capsbench.verdicts.studies import judge_studies

from helpers import RUNS, declared, fake_record, report_of, seeds, store

ROUTERS = ["none", "dynamic", "em"]
MERIT = {"worse": -2, "negligible": 0, "undecided": 0, "equivalent": 0, "better": 2}
accuracies = st.lists(st.lists(st.floats(0.5, 0.6), min_size=5, max_size=5), min_size=3, max_size=3)


@cache
def blank():
    plan = declared(router=ROUTERS, seeds=5, dataset="cifar10")
    return plan, [[fake_record(router=name, dataset="cifar10", seed=seed) for seed in range(5)] for name in ROUTERS]


def judged(scores):
    plan, made = blank()
    for record, score in zip(np.ravel(np.array(made, object)), np.ravel(scores), strict=True):
        record.metrics.test_accuracy = float(score)
    (study,) = judge_studies(Results([record for own in made for record in own], plans=[plan]))
    (word,) = (comparison.word for comparison in study.comparisons if comparison.arm.label == "em")
    return boards(study)[0].places["em"].rank, word


@settings(max_examples=40)
@given(accuracies, st.lists(st.sampled_from([0, 0.001, 0.02, 0.4]), min_size=5, max_size=5))
def test_worse_results_never_raise_a_rank_nor_turn_a_loss_into_a_gain(scores, losses):
    (rank, word), (later, then) = judged(scores), judged([*scores[:2], np.subtract(scores[2], losses)])
    assert later >= rank and (word, then) != ("worse", "better")
    assert then != "better" or np.mean(np.subtract(scores[2], losses)) > np.mean(scores[0])


@settings(max_examples=40)
@given(accuracies, st.floats(0, 0.1))
def test_a_loss_at_every_seed_never_improves_a_verdict(scores, loss):
    assert MERIT[judged([*scores[:2], np.subtract(scores[2], loss)])[1]] <= MERIT[judged(scores)[1]]


@pytest.mark.parametrize(
    ("status", "trouble", "mean"), [("done", "collapsed", "50.00"), ("diverged", "diverged", "66.00")]
)
def test_a_run_that_did_not_learn_counts_and_the_answer_says_so(status, trouble, mean):
    made = [fake_record(0.7 + seed / 1000, router="none", seed=seed) for seed in range(5)]
    made += [fake_record(0.7666667, seed=seed) for seed in range(3)]
    made += [fake_record(0.1, status=status, seed=seed) for seed in (3, 4)]
    for record in made[-2:] if status == "done" else ():
        record.metrics.commonest_prediction = 1
    report = report_of(Results(made, plans=[declared(router=["none", "dynamic"], seeds=5)]))
    (study,), text = report.studies, str(report.answers[0])
    assert study.comparisons[0].wording == f"undecided (untuned, dynamic {trouble} at 2 of 5)"
    assert f"dynamic {trouble} at 2 of 5 seeds on mnist, and those runs count." in text
    assert report.tables[0].rows[1][1].text.startswith(mean) and r"\textbf" not in to_latex(report)


def test_there_is_no_leader_while_a_rival_is_unranked():
    made = seeds(0.5, router="none") + seeds(0.2, router="em") + seeds(0.9)[:2]
    (study,) = judge_studies(Results(made, plans=[declared(router=ROUTERS)]))
    assert list(answers(study, [])) == ["mnist: no leader until dynamic has 3 seeds."]
    assert "leads" not in str(answer(study)) and not supported(study)


def test_a_gain_on_a_few_test_images_is_not_shown_however_well_the_seeds_agree():
    def runs(router, right):
        made = seeds(right.mean(), 0, router=router, dataset="cifar10")
        for record in made:
            record.right, record.data.test_images = base64.b64encode(np.packbits(right)).decode(), len(right)
        return made

    image = np.arange(10_000)
    made = runs("none", image < 7000) + runs("dynamic", image >= 2930)  # 70 more, of 5,930 on which they differ
    assert judge_studies(Results(made))[0].comparisons[0].word == "undecided"
    for record in made:
        record.right = None
    assert judge_studies(Results(made))[0].comparisons[0].word == "better"


def test_seeds_are_paired_only_where_each_draws_its_own_world():
    def word(redraw):
        choices = {"dataset": "parts", "redraw": redraw}
        made = seeds(0.8, 20, router="none", **choices) + seeds(0.81, 20, **choices)
        return judge_studies(Results(made))[0].comparisons[0].word

    assert (word(True), word(False)) == ("better", "undecided")


def test_mnist_has_a_margin_of_its_own_unless_a_study_gives_one():
    made = seeds(0.99, 0.1, router="none") + seeds(0.992, 0.1)
    plans = [declared(router=["none", "dynamic"], **margin) for margin in ({}, {"margin": 0.5})]
    found = [judge_studies(Results(made, plans=[plan]))[0].comparisons[0].word for plan in plans]
    assert found == ["better", "negligible"]


def test_a_verdict_says_if_it_was_extended_or_declared_with_results_in():
    def plan(day, **keywords):
        found = declared(router=["none", "dynamic"], **keywords)
        return found.model_copy(update={"declared": datetime(2026, 1, day, tzinfo=UTC)})

    made = [fake_record(0.8 + 0.1 * (name == "dynamic"), router=name, seed=s) for name in ROUTERS[:2] for s in range(5)]
    for record in made:
        record.finished = datetime(2026, 1, 2 if record.settings.seed < 3 else 4, tzinfo=UTC)
    histories = [[plan(1, seeds=5)], [plan(1), plan(3, seeds=5)], [plan(1, seeds=5), plan(5, seeds=5, margin=2)]]
    found = [judge_studies(Results(made, plans=plans))[-1] for plans in histories]
    assert [study.comparisons[0].marks for study in found] == [(), ("extended",), ("declared afterwards",)]
    assert "declared afterwards" in str(answer(found[2])) and "extended" in found[1].comparisons[0].wording


def test_a_name_that_ends_in_a_number_hides_no_study():
    plans = [declared(name="s1"), declared(name="s1", margin=2), declared(name="s1 2", margin=3)]
    studies = judge_studies(Results(seeds(0.9), plans=plans))
    assert [(study.name, study.statement.margin) for study in studies] == [("s1", 0.5), ("s1 3", 2), ("s1 2", 3)]


def test_a_table_is_named_by_its_study_whatever_else_is_shown():
    names = ["b", "a", "lr<0.01", "lr>0.01", "Опыт", "a 2", "a-2"]
    results = Results(seeds(0.9), plans=[declared(name=name) for name in names])

    def accuracy_tables(**view):
        return {t.study.name: t.name for t in report_of(results, **view).tables if t.name.startswith("accuracy")}

    found = accuracy_tables()
    assert len(set(found.values())) == len(names) and all(name.isascii() for name in found.values())
    assert accuracy_tables(studies=["a"]) == {"a": found["a"]} == {"a": "accuracy-study-a"}


def test_a_declaration_can_be_reworded_back_and_withdrawn(cli):
    store(seeds(0.8, router="none") + seeds(0.9))
    for question in ("First?", "Second?", "First?"):
        save_plan(declared(name="mine", router=ROUTERS[:2], seeds=300, question=question), RUNS)
    assert "First?" in (out := cli("status").out) and "594 missing" in out
    assert "Choose from: mine" in cli("matrix", "--withdraw", "other", code=1).err
    cli("matrix", "--withdraw", "mine")
    save_plan(declared(name="mine", router=ROUTERS[:2]), RUNS)
    assert "6 cells: 6 done" in cli("status").out and len(list(RUNS.glob("plans/withdrawn/*.json"))) == 2
