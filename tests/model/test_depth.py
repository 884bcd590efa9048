"""Convolutional capsule layers, their starting weights, and matrix capsules."""

from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import capsbench
from capsbench import ConvCapsules, UserError, squash
from capsbench.data.scenes import overlay, to_pixels
from capsbench.kernels.backends import FASTEST
from capsbench.model.networks import Task, build_network, count_parameters
from capsbench.routing.couplings import router_inputs
from capsbench.routing.router import routers_in, votes_of
from capsbench.routing.tuned import FusedVotes
from capsbench.runs.resolve import resolve

from helpers import ROUTERS, SINKHORN, tiny, train, trained, training

MATRIX = {"preset": "matrix-small", "hidden_types": 3, "epochs": None}
OWN = """
from capsbench import Capsules, Router, squash

class Own(Router):
    def route(self, votes):
        return Capsules.from_pose(squash(votes.agree(votes.total())))
"""


@pytest.mark.parametrize("name", ["dynamic", "em"])
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 1)])
def test_each_position_routes_its_own_window(name, stride, padding):
    layer = ConvCapsules(name, 2, 3, in_dim=4, stride=stride, padding=padding, weight_std=0.5).double()
    pose, activation = torch.randn(2, 5, 4, 2, 4).double(), torch.rand(2, 5, 4, 2).double()
    out = layer(pose, activation)
    pose, activation = (F.pad(x, (0, 0, 0, 0, *[padding] * 4)) for x in (pose, activation[..., None]))
    assert out.pose.shape == (2, 3, 2, 3, 8)
    for y, x in product(range(3), range(2)):
        u, a = (part[:, stride * y :][:, :3, stride * x :][:, :, :3].flatten(1, 3) for part in (pose, activation))
        torch.testing.assert_close((out.pose[:, y, x], out.presence[:, y, x]), tuple(layer.router(u, a[..., 0])))


@pytest.mark.parametrize("name", ["em", "vb"])
def test_a_child_of_activation_zero_counts_for_nothing(name):
    router, u, activation = capsbench.make_router(name, 6, 3).eval(), torch.randn(2, 6, 8), torch.rand(2, 6)
    activation[:, 0] = 0
    moved = torch.cat([9 + u[:, :1], u[:, 1:]], dim=1)
    torch.testing.assert_close(router(moved, activation), router(u, activation))
    assert not torch.allclose(router(moved).pose, router(u).pose)


@pytest.mark.parametrize("router", [*ROUTERS, SINKHORN], ids=lambda name: Path(name).stem)
@pytest.mark.parametrize("choices", [{"capsule_layers": 8}, MATRIX], ids=["deepest", "matrix"])
def test_every_router_trains_in_a_stack_on_the_fused_passes(router, choices, backends_used):
    before, after = (make(router=router, max_steps=2, batch_size=4, **choices).network for make in (training, trained))
    pairs = list(zip(routers_in(before), routers_in(after), strict=True))
    assert len(pairs) == choices.get("capsule_layers", 3) and backends_used <= {FASTEST}
    assert all(now.weight.isfinite().all() and not torch.equal(then.weight, now.weight) for then, now in pairs)


@pytest.mark.parametrize("router", ["none", "dynamic", "attention", "em"])
def test_calibration_gives_every_router_the_same_lengths(router):
    run = training(router=router, capsule_layers=4)
    images = overlay(to_pixels(run.splits.training_scenes(32).images))
    outs = [layer(*router_inputs(run.network, layer, images)) for layer in routers_in(run.network)]
    assert [out.pose.norm(dim=-1).mean().item() for out in outs] == pytest.approx([0.5, 0.5, 0.5, 0.2], rel=0.01)


def test_a_router_that_normalises_its_poses_starts_as_none_does_and_its_statistics_stay_fresh():
    none, vb = (training(router=name, capsule_layers=2).network.hidden[0].router for name in ("none", "vb"))
    torch.testing.assert_close(vb.weight, none.weight, rtol=2e-3, atol=0)
    assert vb.pose_norm.num_batches_tracked == 0


def test_evidence_is_kept_for_each_layer_and_failed_capsules_are_named(cli):
    run = train(router="em", capsule_layers=3)
    assert [len(layer.entropy) for layer in run.evidence.layers] == [3, 3, 3]
    assert "Each routed layer" in cli("report", "--section", "evidence").out
    assert capsbench.load(run.run_id)(torch.rand(2, 1, 24, 24)).presence.shape == (2, 10)
    assert len(cli("inspect", run.run_id).out.split()) == 4
    for factor, state in (("0", "dead"), ("1e4", "saturated")):
        Path("own.py").write_text(
            OWN.replace("squash(votes.agree(votes.total()))", f"squash({factor} + 0 * votes.total())")
        )
        assert (
            f"100% of the capsules are {state}"
            in cli("run", *tiny(router="own.py", capsule_layers=2), "--no-mlflow").err
        )
        assert f"1 with {state} capsules" in cli("report", "--format", "csv").out


@pytest.mark.parametrize(("preset", "parameters"), [("matrix-small", 68_618), ("matrix", 316_650)])
def test_hintons_networks_have_his_parameters(preset, parameters):
    network = build_network(resolve({"preset": preset}), Task((2, 32, 32), 5))
    assert count_parameters(network) == parameters and network.router.shape.children == 25 * network.router.shape.types


def test_a_matrix_vote_is_a_product_of_matrices_and_the_last_gets_its_coordinates():
    network = build_network(resolve({"preset": "matrix-small"}), Task((1, 32, 32), 5))
    for router in (network.hidden[0].router, network.router):
        u, activation = router_inputs(network, router, torch.rand(2, 1, 32, 32))
        weight = router.weight.repeat(u.shape[1] // len(router.weight), 1, 1, 1)
        expected = torch.einsum("birk,ikjc->bijrc", u[..., :16].unflatten(2, (4, 4)), weight)
        if router is network.router:
            place = torch.cartesian_prod(*[torch.linspace(-0.4, 0.4, 5)] * 2).repeat_interleave(16, dim=0)
            expected[..., :2, 3] += place[:, None]
        torch.testing.assert_close(votes_of(router, FusedVotes, u).dense(), expected.flatten(3))
        assert not torch.allclose(activation, u.norm(dim=2))


def test_the_layer_serves_in_another_network():
    layer = ConvCapsules("dynamic", 4, 5, padding=1, iterations=2)
    pose = squash(torch.randn(8, 6, 6, 4, 8))
    capsbench.calibrate(layer, pose)
    assert layer(pose).presence.mean().item() == pytest.approx(0.2, rel=0.01)
    with pytest.raises(UserError, match=r"takes \[batch, height, width, 4, 8\]"):
        layer(pose[0])


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"capsule_layers": 9}, "capsule_layers cannot be"),
        ({"capsule_layers": 3, "crop": 19}, "Use --capsule-layers 1, --padding same or a larger --image-size"),
        (MATRIX | {"capsule_layers": 5}, "Use --capsule-layers 4 or"),
        ({"hidden_types": 4}, "one routed layer has no hidden capsules"),
        ({"capsule_layers": 2, "options.weight_std": 1}, "calibrated"),
        ({"capsule_layers": 8, "hidden_types": 4096}, "It would fit with --capsule-layers 2 or --hidden-types"),
    ],
)
def test_a_stack_that_cannot_be_is_refused_with_what_would_do(cli, choices, message):
    assert message in cli("run", *tiny(**choices), code=1).err
