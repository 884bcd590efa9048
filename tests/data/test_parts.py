"""Scenes whose parts have known wholes, and any other data that is capsules."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from capsbench.variants.datasets import parts
from numpy.random import RandomState
from scipy.stats import ks_2samp
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.neural_network import MLPClassifier

import capsbench
from capsbench import Capsules, Router, Truth, UserError, squash
from capsbench.api.reproduce import reproduce
from capsbench.data.catalog import data_hash
from capsbench.data.scenes import as_scenes
from capsbench.model.networks import Task, build_network, count_parameters
from capsbench.probes.assignment import score_assignment
from capsbench.probes.results import Assignment
from capsbench.records.frame import runs_frame
from capsbench.report.figures import draw_figures
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import resolve
from capsbench.settings.definition import TUNING_SEED
from capsbench.settings.names import builtin_datasets
from capsbench.training.evaluation import Evaluator

from helpers import CPU, ROUTERS, declared, fake_record, load, report_of, seeds, tables_of

WORLD = parts.make_world(RandomState(0))
TASK = Task((1, 24, 4), 12)


def scenes(count, seed=1, objects=3, clutter=0, noise=0.05):
    return parts.draw(WORLD, count, RandomState(seed), objects, clutter, noise)


def share_found(scores, labels):
    return (np.sort((-scores).argsort(1)[:, : labels.shape[1]]) == np.sort(labels)).all(1).mean()


def run(**keywords):
    return capsbench.train(**{"dataset": "parts", "max_steps": 5, "test_limit": 200, "mlflow": False} | keywords)


def test_every_machine_makes_the_same_scenes():
    assert data_hash(resolve({"dataset": "parts"}), Path())[:12] == "6c24a000f621"
    assert (WORLD.owns.sum(0) == 4).all() and (WORLD.owns.sum(1) == 8).all()


@pytest.fixture
def few_scenes(monkeypatch, tmp_path):
    """Returns a data folder, under which no other test has loaded them."""
    monkeypatch.setattr(parts, "SCENES", dict.fromkeys(parts.SCENES, 320))
    return tmp_path


def test_each_seed_has_a_world_of_its_own_under_one_hash(few_scenes):
    def world(**choices):
        settings = resolve({"dataset": "parts"} | choices)
        settings = settings.model_copy(update={"data_hash": data_hash(resolve({"dataset": "parts"}), few_scenes)})
        wholes = prepare(settings, few_scenes).dataset.truth.wholes
        return tuple(frozenset(kind.tolist()) for kind in wholes.T)  # the owners of each kind

    assert len({world(seed=seed) for seed in (0, 1, 2, TUNING_SEED, 2**32 - 1)}) == 5
    assert world(seed=1) == world(seed=1, router="em", test_limit=9) != world(seed=1, redraw=False) == world()
    assert all(resolve({"dataset": name}).redraw == name.startswith("parts") for name in builtin_datasets())


@pytest.mark.parametrize("redraw", [True, False])
def test_a_run_that_is_used_again_gets_its_own_world(few_scenes, redraw):
    record = run(router="em", seed=1, redraw=redraw, max_steps=60, data_dir=few_scenes)
    run(seed=2, data_dir=few_scenes)
    probed = capsbench.evaluate(record, "couplings", data_dir=few_scenes, mlflow=False)
    assert probed.accuracy.item() == record.evidence.uniform_accuracy > 0
    assert reproduce(record.run_id, data_dir=few_scenes).identical_weights


def assigned(share, among_owners=True, **choices):
    record = fake_record(dataset="parts", **choices)
    scores = dict.fromkeys(("chance", "from_classes", "oracle", "oracle_accuracy"), share)
    record.evidence.assignment = Assignment(among_owners=among_owners, by_pass=[share], **scores)
    return record


def assignment_rows(made):
    return [row[1:] for name, rows in tables_of(made).items() if name.startswith("assignment") for row in rows]


def test_the_oracle_and_chance_are_means_over_the_worlds():
    rows = assignment_rows([assigned(0.2, router="none"), assigned(0.2), assigned(0.4, seed=1)])
    assert rows[0] == ["oracle", "30.0", "30.0"] and [row[2] for row in rows[1:]] == ["20.0", "30.0", "30.0", "30.0"]


def test_scores_among_all_classes_are_never_pooled_with_those_among_owners():
    def drawn(made):
        ((_, caption, figure),) = (own for own in draw_figures(report_of(made)) if own.name.startswith("assignment"))
        return caption, [y for line in figure.axes[0].lines for y in line.get_ydata()]

    old = [assigned(0.1, False, router="none"), assigned(0.1, False)]
    both = [*old, assigned(0.5, seed=1)]
    assert [row[2] for row in assignment_rows(old)] == ["10.0"] * 5
    assert [row[2] for row in assignment_rows(both)] == ["50.0", "n/a", "50.0", "50.0", "50.0"]
    assert "all classes" in drawn(old)[0] and drawn(both)[1] == [50]
    assert runs_frame(both)[["assignment", "assignment_among_all"]].mean().tolist() == [0.5, 0.1]


def test_the_real_parts_of_an_object_vote_for_one_pose_and_the_oracle_finds_them():
    exact = scenes(200, noise=0, objects=1)
    turn = exact.turn / WORLD.turn[exact.labels[:, 0]]
    place = (exact.place - turn * WORLD.offset[exact.labels[:, 0]])[exact.wholes >= 0].reshape(200, 8)
    assert place.std(1).max() < 1e-9 < place[:, 0].std()
    guesses, wholes = parts.oracle(WORLD, noisy := scenes(1000), 0.05)
    assert (np.sort(guesses) == np.sort(noisy.labels)).all(1).mean() > 0.98
    assert (wholes == noisy.wholes)[noisy.wholes >= 0].mean() > 0.99
    assert (scenes(1000, clutter=0.4).wholes >= 0).mean() == pytest.approx(0.6 * (noisy.wholes >= 0).mean(), abs=0.02)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("seen", "least", "most"),
    [
        (lambda s: np.hstack([abs(s.turn), abs(s.place)]), 0, 0.35),
        (lambda s: np.hstack([s.place.real, s.place.imag]), 0, 0.4),
        (lambda s: s.as_split().images.flatten(1).numpy(), 0.65, 1),
    ],
    ids=["lengths", "position", "all, so that the learner can learn"],
)
def test_the_labels_cannot_be_had_by_a_shortcut(seen, least, most):
    train, test = scenes(15_000), scenes(1000, seed=2)
    learner = MLPClassifier(128, learning_rate_init=0.01, max_iter=12, random_state=0)
    learner.fit(seen(train).astype(np.float32), np.eye(12)[train.labels].sum(1))
    assert least <= share_found(learner.predict_proba(seen(test)), test.labels) <= most


def test_every_kind_is_present_in_every_scene_and_clutter_looks_like_any_other_part():
    made = scenes(4000)
    assert (abs(made.turn) > 0.2).all()
    for numbers in (abs(made.turn), abs(made.place), np.angle(made.place / made.turn)):
        assert all(
            ks_2samp(own[real], own[~real]).pvalue > 1e-4
            for own, real in zip(numbers.T, made.wholes.T >= 0, strict=True)
        )


def test_nearness_does_not_group_the_parts():
    test, agreement = scenes(60), []
    for place, wholes in zip(test.place, test.wholes, strict=True):
        points = np.stack([place.real, place.imag], 1)[wholes >= 0]
        agreement.append(
            adjusted_rand_score(wholes[wholes >= 0], KMeans(3, n_init=1, random_state=0).fit_predict(points))
        )
    assert np.mean(agreement) < 0.45


def test_a_run_is_scored_pass_by_pass_between_chance_and_the_oracle(cli):
    flags = ["--router", "em", "--dataset", "parts", "--max-steps", 150, "--test-limit", 500, "--no-mlflow"]
    assert "parts assigned among possible owners, by pass: 25.0%" in cli("run", *flags).out
    record = capsbench.Record(**json.loads(cli("run", *flags, "--json").out))
    found = record.evidence.assignment
    assert found.by_pass[0] == pytest.approx(1 / 4) and found.chance < found.by_pass[-1] < found.oracle
    assert 0.25 < found.chance < 0.27 < found.from_classes < 0.86 and found.oracle_accuracy > 0.98
    assert [row[0] for row in assignment_rows([record])] == ["oracle", "em", "guess from the true classes", "chance"]
    assert "oracle" in cli("report").out and "it is for images" in cli("evaluate", "--no-mlflow", code=1).err
    assert capsbench.load(record.run_id)(scenes(5).as_split().images).presence.shape == (5, 12)
    cli("sync"), cli("inspect", record.run_id), cli("evaluate", "--probe", "couplings", "--no-mlflow")


class Told(Router):
    """It sends each child to the class that the child's first number names."""

    def route(self, votes):
        c = torch.nn.functional.one_hot(votes.u[..., 0].round().long(), self.shape.parents)
        return Capsules.from_pose(squash(votes.weighted(c.float())))


def test_the_score_by_hand():
    wholes = torch.tensor(
        [[0, 1, 2], [1, 1, -1], [0, 0, 2], [0, 1, 2]]
    )  # the last kind has one whole, and is not scored
    told, labels = (
        torch.tensor([[0, 1, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0]]),
        torch.tensor([[0, 1], [1, 2], [0, 2], [0, 1]]),
    )
    network = build_network(resolve({"dataset": "parts"}), Task((1, 3, 1), 3))
    network.router = capsbench.make_router(Told, 3, 3, 1, 8)
    test = as_scenes(capsbench.Split(told[..., None].float(), labels))
    # Six are right and one is wrong. One is sent to a class that never owns its kind, so its two owners tie.
    found = score_assignment(Evaluator(network, CPU), test, Truth(wholes), 3)
    assert (found.by_pass, found.chance, found.from_classes, found.oracle) == ([6.5 / 8], 6 / 8, 6 / 8, None)


@pytest.mark.parametrize(
    "choices", [*({"router": name} for name in ROUTERS if name != "graph"), {"model": "mlp"}], ids=str
)
def test_every_router_and_the_control_take_capsules_and_are_of_a_size(choices):
    network = build_network(resolve({"dataset": "parts"} | choices), TASK)
    assert network(scenes(7).as_split().images).presence.shape == (7, 12)
    weights = network.router.weight.numel() if "router" in choices else count_parameters(network)
    assert weights == pytest.approx(24 * 4 * 12 * 8, rel=0.02)


def test_a_router_that_needs_a_grid_has_no_score_on_capsules(cli):
    assert "needs children on a grid" in cli("run", "--router", "graph", "--dataset", "parts", code=1).err
    assert [row.settings.router for row in declared(router=["none", "graph"], dataset="parts").rows] == ["none"]


def test_the_wide_control_has_512_units_a_layer():
    network = build_network(resolve({"dataset": "parts", "model": "mlp-wide", "read_out": "fixed"}), TASK)
    assert count_parameters(network) == (96 + 1) * 512 + (512 + 1) * 512 + (512 + 1) * 12


@pytest.mark.parametrize("children", [96, 192, 384])
def test_with_k_times_the_children_root_k_times_as_many_are_real_and_the_oracle_finds_them(few_scenes, children):
    made = load(f"parts-children-{children}", few_scenes)
    assert made.train.images.shape == (320, children, 4) and len(made.train.images.unique(dim=0)) == 320
    usual, is_real = (scenes(1000).wholes >= 0).sum(1).mean(), made.truth.wholes >= 0
    assert is_real.sum().item() / 320 == pytest.approx(usual * (children / 24) ** 0.5, rel=0.03)
    assert (made.truth.oracle_labels.sort().values == made.test.labels.sort().values).all(1).float().mean() > 0.95
    assert (made.truth.oracle_wholes == made.truth.wholes)[is_real].float().mean() > 0.95


def test_a_rung_may_test_on_more_objects_than_it_trained_on(few_scenes):
    record = run(dataset="parts-more-objects", data_dir=few_scenes)
    assert (record.data.objects, sum(record.data.test_counts)) == (2, 4 * 200)
    more = load("parts-more-objects", few_scenes)
    assert (more.test.labels.shape, more.unfamiliar.take(None).labels.shape) == ((320, 2), (320, 4))
    assert record.metrics.familiar_accuracy not in (None, record.metrics.test_accuracy)
    turned = load("parts-wider-turns", few_scenes)
    assert not torch.equal(turned.unfamiliar.take(None).images, turned.test.images)


def test_the_ladder_is_drawn_against_each_difficulty():
    made = [r for name in ("parts", "parts-objects-4", "parts-noise-10") for r in seeds(0.9, dataset=name)]
    drawn = {name: figure for name, _, figure in draw_figures(report_of(made)) if name.startswith("ladder")}
    assert list(drawn) == ["ladder-objects-standard", "ladder-noise-standard"]
    assert [label.get_text() for label in drawn["ladder-objects-standard"].axes[0].get_xticklabels()] == ["3", "4"]
    assert fake_record(dataset="parts", preset="small").run_id == fake_record(dataset="parts").run_id


def test_accuracy_and_step_time_are_drawn_against_the_children_from_one_machine():
    made = [r for name in ("parts", "parts-children-96", "parts-noise-10") for r in seeds(0.9, 0, dataset=name)]
    made.append(fake_record(dataset="parts", seed=9, hardware={"name": "B"}))
    for record, seconds in zip(made, [0.04, 0.08, 0.12, 1, 1, 1, 5, 5, 5, 99], strict=True):
        record.train_seconds = seconds  # of 40 steps
    ((_, caption, figure),) = (own for own in draw_figures(report_of(made)) if own.name.startswith("ladder-children"))
    accuracy, cost = (axes.lines[0].get_ydata().tolist() for axes in figure.axes)
    assert (accuracy, cost) == (pytest.approx([90, 90]), pytest.approx([2, 25])) and "step on A" in caption
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == ["24", "96"]
    assert {"1", "10"} <= {label.get_text() for label in figure.axes[1].get_yticklabels()}


def own_arrays():
    made, names = scenes(100), np.array([*"abcdefghijkl", "nothing"])
    return {
        "capsules": 300 * made.as_split().images.numpy(),
        "labels": names[made.labels],
        "wholes": names[made.wholes],
    }


def test_a_users_own_capsules_come_as_a_file_or_a_dict_at_any_scale(cli):
    np.savez("keypoints.npz", **(arrays := own_arrays()))
    assert "24 capsules of 4 numbers, and 3 labels" in cli("data", "keypoints.npz").out
    record = run(dataset="keypoints.npz")
    assert record.run_id == run(dataset=arrays).run_id and record.evidence.assignment.by_pass
    smaller = run(dataset=arrays | {"capsules": arrays["capsules"] / 300})
    assert dict(smaller.loss_curve) == pytest.approx(dict(record.loss_curve), rel=1e-3)
    columns = (arrays["labels"][..., None] == np.array(list("abcdefghijkl"))).any(1)
    assert run(dataset={"capsules": arrays["capsules"], "y": columns}).data.objects == 3
    assert run(dataset={"capsules": arrays["capsules"], "y": np.arange(100) % 2}).evidence.assignment is None


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        ({"capsules": np.zeros((100, 96))}, {}, "scenes x capsules x dimensions"),
        ({"capsules": np.full((100, 24, 4), np.nan)}, {}, "zeros for a capsule that is absent"),
        ({"labels": np.tri(100, 12)}, {}, "1 to 12 labels"),
        ({"labels": np.full((100, 2), 7)}, {}, "twice"),
        ({"labels": np.arange(99)}, {}, "100 scenes for 99 labels"),
        ({"wholes": np.zeros(100)}, {}, "100 x 24"),
        ({}, {"flip": True}, "flip does not apply"),
        ({}, {"redraw": True}, "redraw does not apply"),
        ({}, {"dataset": "digits", "redraw": True}, "digits cannot generate"),
        ({}, {"dataset": "parts", "folds": 3}, "need --redraw false"),
        ({}, {"channels": 8}, "takes no channels"),
        ({}, {"model": "cnn"}, "takes images"),
        ({}, {"preset": "paper"}, "is for images"),
        ({}, {"dataset": "digits", "model": "mlp"}, "takes capsules"),
        ({"capsules_test": np.ones((2, 24, 4)), "y_test": np.array([[*"abc"], [*"abz"]])}, {}, "'z' .* missing from"),
    ],
)
def test_what_is_wrong_with_capsules_is_named(change, keywords, message):
    with pytest.raises(UserError, match=message):
        run(**{"dataset": own_arrays() | change} | keywords)
