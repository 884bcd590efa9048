from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from capsbench.variants.probes.rotation import rotate
from capsbench.variants.probes.shuffle import shuffle_patches

from capsbench.data.dataset import Dataset, Split, Unfamiliar
from capsbench.probes.evidence import gather_evidence
from capsbench.routing.router import Capsules
from capsbench.runs.resolve import resolve
from capsbench.settings.definition import CHOICES
from capsbench.training.evaluation import Evaluator, is_right
from capsbench.training.schedule import Schedule

from helpers import CPU, ROUTERS, SINKHORN, load, same_weights, trained, training

CHANGES = {
    "router": "attention",
    "seed": 1,
    "max_steps": 5,
    "batch_size": 15,
    "lr": 0.01,
    "optimiser": "sgd",
    "weight_decay": 0.1,
    "schedule": "exponential",
    "loss": "spread",
    "read_out": "fixed",
    "recon_weight": 0.01,
    "decoder": "unmasked",
    "precision": "bf16",
    "path": "plain",
    "model": "cnn",
    "backbone": "resnet",
    "channels": 12,
    "types": 3,
    "capsule_layers": 2,
    "padding": "same",
    "primary_divisor": 2.0,
    "init": "truncated",
    "shift": 1,
    "balance": True,
    "flip": True,
    "jitter": True,
    "crop": 22,
    "standardise": "dataset",
    "validation": False,
    "options.iterations": 2,
    "options.detach": True,
    "options.zero_logit": True,
    "options.shared_weights": True,
    "options.class_bias": True,
    "options.weight_std": 0.1,
}


def digits():
    return load("digits")


@cache
def baseline():
    return trained()


@pytest.mark.parametrize("name", CHANGES)
def test_fault_17_every_setting_changes_the_weights_and_the_name(name):
    changed = trained(**{name: CHANGES[name]})
    assert not same_weights(changed, baseline()) and changed.settings.run_id != baseline().settings.run_id


def test_fault_17_no_setting_escapes_that_test():
    assert CHOICES.keys() - CHANGES.keys() == {
        "scale_votes",  # these four need other data, and tests/data/test_own_learning.py has them
        "stride",
        "group",
        "folds",
        "redraw",  # tests/data/test_parts.py has it
        "label_column",  # tests/data/test_safe_defaults.py has these two
        "exact_labels",
        "backbone_size",  # tests/model/test_pretrained.py has these four
        "backbone_lr",
        "start_from",
        "scenes",
        "dataset",
        "preset",
        "epochs",
        "image_size",
        "test_limit",
        "momentum",
        "hidden_types",
    }
    assert not same_weights(*(training(capsule_layers=2, hidden_types=types) for types in (2, 3)))
    assert [training(epochs=n, max_steps=999).progress.total_steps for n in (1, 2)] == [82, 164]
    assert len(training(test_limit=7).splits.test.labels) == 7


@pytest.mark.parametrize(
    "choices",
    [
        *({"router": name} for name in ROUTERS),
        {"model": "cnn"},
        {"backbone": "resnet"},
        {"optimiser": "sgd"},
        {"capsule_layers": 3, "router": "vb"},
    ],
)
def test_fault_19_the_seed_fixes_the_weights_through_warm_up_and_resuming(choices):
    few = replace(digits(), train=digits().train.take(slice(70)))  # four steps to an epoch
    choices = choices | {"dataset": few, "max_steps": 7}
    first = training(**choices)
    first.step.warm_up()
    for _ in range(2):
        first.advance(seconds=0)
    saved = {name: tensor.clone() for name, tensor in first.state().items()}
    second = training(**choices)
    second.progress = first.progress
    second.restore(saved)
    while not second.finished:
        second.advance()
    whole = trained(**choices)
    assert same_weights(second, whole) and second.progress.history == whole.progress.history


@pytest.mark.parametrize("router", ["dynamic", "em"])
def test_plain_and_tuned_training_stay_together(router):
    curves = [trained(router=router, path=path, max_steps=20).progress.loss_curve for path in ("plain", "tuned")]
    assert [loss for _, loss in curves[0]] == pytest.approx([loss for _, loss in curves[1]], rel=2e-3)


def with_shuffled_test_labels():
    images, labels = digits().test
    return replace(digits(), test=Split(images, labels[torch.randperm(len(labels))]))


def test_faults_15_and_16_test_labels_reach_neither_the_weights_nor_the_decoder():
    honest, shuffled = baseline(), trained(with_shuffled_test_labels())
    assert same_weights(honest, shuffled) and not torch.equal(honest.splits.test.labels, shuffled.splits.test.labels)
    drawn = [run.evaluator.reconstruct(run.splits.test)[1] for run in (honest, shuffled)]
    errors = [run.evaluator.score(run.splits.test, reconstruct=True).reconstruction_mse for run in (honest, shuffled)]
    assert torch.equal(*drawn) and errors[0] == errors[1] > 0


def test_fault_20_evaluation_repeats_and_shifts_are_drawn_for_each_image():
    run = trained(model="cnn")
    assert torch.equal(*(run.evaluator.score(run.splits.test).presence for _ in range(2)))
    assert torch.equal(run.splits.test.images[:, 0], digits().test.images)
    assert len(run.step.layout[:, 0, 1:3].unique(dim=0)) > 5


class ReadsFirstPixel(torch.nn.Module):
    decoder = None

    def forward(self, images):
        presence = torch.nn.functional.one_hot((255 * images[:, 0, 0, 0]).round().long(), 10).float()
        return Capsules(presence[..., None], presence)


def test_fault_7_the_last_partial_batch_counts_like_any_other():
    labels = torch.arange(101) % 10
    images = labels.byte().view(101, 1, 1, 1, 1).clone()
    images[-1] = 5
    assert Evaluator(ReadsFirstPixel(), CPU, batch=100).score(Split(images, labels[:, None])).accuracy == 100 / 101


def test_each_epoch_shows_every_image_and_all_routers_see_the_same_batches():
    first, second = training(router="none"), training(router="em")
    assert len(first._epoch_layouts(0)[..., 0].unique()) == len(first.splits.train.labels)
    assert torch.equal(first._epoch_layouts(1), second._epoch_layouts(1))
    assert not torch.equal(first._epoch_layouts(0), first._epoch_layouts(1))


def test_overlapping_digits_are_right_only_if_both_are():
    presence = torch.tensor([[0.9, 0.8, 0.1]]).expand(3, -1)
    assert is_right(presence, torch.tensor([[0, 1], [1, 0], [0, 2]])).tolist() == [True, True, False]


def test_schedules():
    schedule = Schedule(54_000, 128, 30, None)
    lr, _, margin = (
        training(loss="spread").step.schedule(schedule.learning_rates(1e-3, "cosine"), schedule.progress()).T
    )
    assert len(lr) == 30 * 422 and lr.argmax() == 632 and lr.max().item() == pytest.approx(1e-3) and lr[-1] < 1e-9
    assert margin[[0, len(lr) // 4, len(lr) // 2, -1]].tolist() == pytest.approx([0.2, 0.55, 0.9, 0.9])
    paper = resolve({"preset": "paper", "dataset": "cifar10"})
    lr = Schedule(50_000, paper.batch_size, paper.epochs, paper.max_steps).learning_rates(paper.lr, paper.schedule)
    assert lr[[0, 2000, -1]].tolist() == pytest.approx([1e-3, 0.96e-3, 1e-6])


def test_fault_14_the_spread_margin_is_logged():
    assert trained(loss="spread").progress.history[-1].spread_margin == pytest.approx(0.9)


def test_the_affine_accuracy_is_taken_at_the_first_epoch_that_matches():
    test = Split(torch.nn.functional.pad(digits().test.images, (0, 0, 2, 2, 2, 2)), digits().test.labels)
    hard, affine = (replace(digits(), canvas=28, unfamiliar=Unfamiliar(test.sample, 355, mark)) for mark in (1, 0.01))
    assert trained(hard).progress.matched.reached is False
    run = training(affine, batch_size=400, max_steps=8)
    while not run.progress.history:
        run.advance()
    then = run.evaluator.score(run.splits.test).accuracy
    while not run.finished:
        run.advance()
    assert run.progress.matched.model_dump() == {"mark": 0.01, "reached": True, "epoch": 1, "affine_accuracy": then}


def test_evidence_tells_routing_from_none():
    found = {}
    for router in ("none", "em"):
        run = trained(router=router, max_steps=40)
        run.network.primary.weight.data[:8] = run.network.primary.bias.data[:8] = 0  # one of two types is dead
        found[router] = gather_evidence(run.evaluator, run.splits.test.sample(100))
    none, em = found.values()
    assert none.coupling_entropy == pytest.approx([1]) and none.coupling_variation == pytest.approx([0], abs=1e-6)
    assert none.uniform_accuracy == none.accuracy and none.dead_capsules == em.dead_capsules == 0.5
    assert em.coupling_entropy[0] == pytest.approx(1) and em.coupling_entropy[2] < 0.9 < 10 * em.coupling_variation[2]


def test_shuffling_moves_whole_patches_and_rotating_turns():
    scenes = Split(torch.randint(256, (2, 1, 18, 18, 3), dtype=torch.uint8), torch.zeros(2, 1))

    def patches(images):
        return sorted(images[0, y : y + 4, x : x + 4].tolist() for y in range(0, 16, 4) for x in range(0, 16, 4))

    shuffled = shuffle_patches(scenes, 4).images
    assert patches(shuffled[0]) == patches(scenes.images[0]) and not torch.equal(shuffled, scenes.images)
    assert torch.equal(rotate(scenes, 90).images, scenes.images.rot90(-1, (2, 3)))


def test_a_step_that_cannot_be_captured_trains_on_with_a_notice(monkeypatch, capsys):
    run = training()
    monkeypatch.setattr("capsbench.training.step.capture", lambda step, *rest: step)
    capturable = training().step
    capturable._capture(rewind=lambda: None)
    monkeypatch.setattr(type(run.network.router), "capturable", False)
    run.step._capture(rewind=lambda: None)
    assert capturable.graphed and "capturable = False" in capsys.readouterr().err
    while not run.finished:
        run.advance()
    assert not run.step.graphed and same_weights(run, baseline())


@pytest.mark.parametrize("router", ["dynamic", "em", SINKHORN], ids=["dynamic", "em", "sinkhorn"])
def test_the_whole_objective_traces_into_one_graph(router):
    step = training(router=router).step
    outs = torch.compile(step.objective, backend="aot_eager", fullgraph=True)(), step.objective()
    torch.testing.assert_close(*([loss, accuracy, dict(extras.metrics)] for loss, accuracy, extras in outs))


@pytest.mark.parametrize("router", [*ROUTERS, SINKHORN], ids=lambda name: Path(name).stem)
def test_the_step_never_reads_a_value_on_the_host(router):
    """What a CUDA graph needs, checked without one: meta tensors have no values to read."""
    step = training(router=router, jitter=True, loss="spread", standardise="image", path="plain").step
    step.network.to("meta")
    for name in ("source", "layout", "scheduled", "scores"):
        setattr(step, name, getattr(step, name).to("meta"))
    step.device, step.optimiser = torch.device("meta"), Mock()
    step.run_eagerly()
    assert step.network.router.weight.grad.is_meta and len(step.logged) == 2 * (router == SINKHORN)


def test_fault_10_learning_goes_on_beyond_a_dozen_classes():
    patterns = torch.randint(2, (52, 5, 5, 1), dtype=torch.uint8).repeat_interleave(4, 1).repeat_interleave(4, 2)
    images = Split(255 * patterns, torch.arange(52) % 26)
    choices = {"shift": 0, "validation": False, "recon_weight": 0, "batch_size": 52, "channels": 16, "types": 8}
    run = trained(Dataset(tuple(map(str, range(26))), images, images), **choices, max_steps=150, lr=0.01)
    assert run.evaluator.score(run.splits.test).accuracy == 1
