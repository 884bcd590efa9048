"""What each probe does to an image, and the attacks against Foolbox's."""

from functools import cache

import pytest
import torch

import capsbench
from capsbench import Probe
from capsbench.data.scenes import overlay, to_pixels
from capsbench.extensions.finding import Extension
from capsbench.extensions.loading import load_class
from capsbench.probes import attacks
from capsbench.routing.votes import Votes

from helpers import trained


@cache
def run(**choices):
    return trained(
        max_steps=150, **({"lr": 0.005} if "model" in choices else {"lr": 0.02, "recon_weight": 0}), **choices
    )


def probe(name, of, source=None):
    return load_class(Extension("probe", name), Probe)(of.evaluator, of.splits.test.sample(60), source)


def batch(of):
    scenes = of.splits.test.sample(16)
    return overlay(to_pixels(scenes.images)).contiguous(), scenes.labels


class Logits(torch.nn.Module):
    def __init__(self, presence):
        super().__init__()
        self.presence = presence

    def forward(self, images):
        return self.presence(images).log()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("choices", [{"standardise": "dataset"}, {"router": "em"}, {"model": "cnn"}], ids=str)
def test_the_attacks_find_the_images_that_foolbox_finds(choices):
    import foolbox

    network = run(**choices).network.eval()
    images, labels = batch(run(**choices))
    theirs = foolbox.PyTorchModel(Logits(lambda x: network(x).presence).eval(), bounds=(0, 1), device="cpu")
    pgd = foolbox.attacks.LinfPGD(rel_stepsize=1 / 8, steps=20, random_start=False)
    for ours, attack in ((attacks.fgsm, foolbox.attacks.FGSM()), (attacks.pgd, pgd)):
        attacked = ours(attacks.white_box(network), images, labels, 0.1)
        _, expected, _ = attack(theirs, images, labels[:, 0], epsilons=0.1)
        assert ((attacked - expected).abs() < 1e-5).float().mean() > 0.98
        assert (attacked - images).abs().max() == pytest.approx(0.1) and 0 <= attacked.min() <= attacked.max() <= 1


def test_an_attacks_gradient_flows_through_every_pass_of_a_detached_router():
    detached, attached = run(router="em", **{"options.detach": True}), trained(router="em", recon_weight=0)
    attached.network.load_state_dict(detached.network.state_dict())
    attached.network.router.votes_type = Votes
    images, labels = batch(detached)
    ours, whole, partial = (
        attacks.fgsm(presence, images, labels, 0.1)
        for presence in (
            attacks.white_box(detached.network),
            lambda x: attached.network(x).presence,
            lambda x: detached.network(x).presence,
        )
    )
    assert (ours != whole).float().mean() < 0.001 < 0.01 < (ours != partial).float().mean()


def test_the_vote_attack_is_pgd_on_the_squashed_mean_vote():
    of = run(router="em")
    images, labels = batch(of)

    def by_the_paper(x):
        votes = torch.einsum("bik,ikjd->bijd", of.network.class_children(x)[0], of.network.router.weight)
        return capsbench.squash(votes.mean(1)).norm(dim=-1)

    attack = probe("vote-attack", of)
    expected = attacks.pgd(by_the_paper, images, labels, 0.1, attack.generator.clone_state())
    assert ((attack.perturb(images, labels, 0.1) - expected).abs() < 1e-5).float().mean() > 0.98


def test_attacks_do_harm_and_transfer_exposes_masked_gradients():
    of, source = run(standardise="dataset"), run(router="none", seed=1).network.eval()
    clean, fgsm, pgd, moved = (
        probe(name, of, source)(epsilon)["accuracy"]
        for name, epsilon in (("pgd", 0), ("fgsm", 0.2), ("pgd", 0.2), ("transfer", 0.2))
    )
    assert pgd <= fgsm < clean - 0.3 and pgd <= moved < clean - 0.3
    with of.network.register_forward_pre_hook(lambda _, x: (255 * x[0]).round() / 255):  # which has no gradient
        assert probe("pgd", of)(0.2)["accuracy"] > probe("transfer", of, source)(0.2)["accuracy"] + 0.2


def test_each_corruption_has_the_strength_that_it_states():
    def corrupted(name, images, strength):
        assert torch.equal(probe(name, run()).perturb(images, None, 0), images)
        return probe(name, run()).perturb(images, None, strength)

    grey, dot = torch.full((50, 3, 20, 30), 0.5), torch.zeros(1, 1, 21, 21)
    dot[..., 10, 10] = 1
    assert corrupted("noise", grey, 0.1).std() == pytest.approx(0.1, rel=0.02)
    assert (corrupted("blur", dot, 2).sum(2) * torch.arange(-10, 11) ** 2).sum() == pytest.approx(4, rel=0.01)
    covered = corrupted("occlusion", grey, 0.25) == 0
    assert covered.flatten(1).float().mean(1).unique() == 0.25 and len(covered.unique(dim=0)) > 25
    faded = corrupted("contrast", dot, 0.75)
    torch.testing.assert_close((faded.mean(), faded.std()), (dot.mean(), dot.std() / 4))
