"""The routers against their formulas. Each `test_fault_` rules out a fault seen in public capsule code."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import capsbench
from capsbench.routing.couplings import watch_couplings
from capsbench.routing.tuned import FusedVotes
from capsbench.routing.votes import Votes
from capsbench.runs.resolve import resolve

from helpers import CPU, ROUTERS

pytestmark = pytest.mark.usefixtures("fused")
both_paths = pytest.mark.parametrize("votes_type", [Votes, FusedVotes])
every_router = pytest.mark.parametrize("name", ROUTERS)
squash = capsbench.squash
SUMMED_AND_NONE = ("graph", {"summed": True}), ("none", {})


def perturbed(name, children=7, parents=3, in_dim=3, out_dim=4, votes_type=FusedVotes, **options):
    torch.manual_seed(1)
    router = capsbench.make_router(name, children, parents, in_dim, out_dim, **options).double().eval()
    router.votes_type = votes_type
    for parameter in router.parameters():
        parameter.data.normal_(std=0.5)
    return router


def children_for(router, batch=2):
    return squash(torch.randn(batch, router.shape.children, router.shape.in_dim).double())


def by_the_book(name, router, u, passes=3):
    """One image, with carried logits and stored votes, as the papers write it."""
    votes = torch.einsum("ik,ikjd->ijd", u, router.weight)
    _, parents, dim = votes.shape

    def mix(c):
        return (c[..., None] * votes).sum(0)

    uniform = torch.full(votes.shape[:2], 1 / parents).double()
    if name == "em":
        assignment, a = uniform, u.norm(dim=1, keepdim=True)
        for t in range(1, passes + 1):
            r = assignment * a
            w = r / (r.sum(0) + 1e-6)
            mean = mix(w)
            variance = (w[..., None] * (votes - mean) ** 2).sum(0) + 0.01
            z = -0.01 * (1 - 0.95**t) * r.sum(0) * (router.beta_u + variance.log() / 2).sum(1)
            z = z - z.mean() + router.beta_a
            density = torch.distributions.Normal(mean, variance.sqrt()).log_prob(votes).sum(2)
            assignment = (z.sigmoid().log() + density).softmax(1)
        return mean, z.sigmoid()
    if name == "vb":
        assignment, a, d = uniform, u.norm(dim=1, keepdim=True), torch.arange(dim)
        for _ in range(passes):
            r = assignment * a
            n = r.sum(0)[:, None]
            mean = mix(r) / n
            squares = (r[..., None] * (votes - mean) ** 2).sum(0)
            alpha, kappa, nu = 1 + n[:, 0], 1 + n, dim + 1 + n
            m, psi = n * mean / kappa, 1 / (1 + squares + n / kappa * mean**2)
            log_pi = alpha.digamma() - alpha.sum().digamma()
            log_lambda = ((nu - d) / 2).digamma().sum(1) + dim * math.log(2) + psi.log().sum(1)
            distance = dim / kappa[:, 0] + (nu * psi * (votes - m) ** 2).sum(2)
            assignment = (log_pi + log_lambda / 2 - distance / 2).softmax(1)
        entropy = dim * math.log(2 * math.pi * math.e) / 2 - log_lambda / 2
        z = router.beta_a - (log_pi.exp() * entropy + router.beta_u)
        return router.pose_norm(m[None])[0], router.presence_norm(z[None])[0].sigmoid()
    if name == "heinsen":
        assignment, a, votes = uniform, u.norm(dim=1, keepdim=True), votes + router.bias
        for _ in range(passes):
            use = assignment * a
            score = (router.beta_use * use - router.beta_ignore * (a - use)).sum(0)
            w = use / (use.sum(0) + 1e-6)
            variance = (w[..., None] * (votes - mix(w)) ** 2).sum(0) + 1e-5
            density = torch.distributions.Normal(mix(w), variance.sqrt()).log_prob(votes).sum(2)
            assignment = (score.sigmoid().log() + density).softmax(1)
        return mix(w), score.sigmoid()
    if name == "hough":
        pairs = sum((-(vote - votes).square().sum(2)).exp().sum(0) for vote in votes) / len(votes)
        return squash(mix(uniform)), (router.gain * (pairs.log() - 1) + router.bias).sigmoid()
    if name == "max-min":
        b, c = 0, torch.ones_like(uniform)
        for _ in range(passes):
            b = b + (votes * (pose := squash(mix(c)))).sum(2)
            c = torch.stack([(row - row.min()) / (row.max() - row.min()) for row in b])
        return pose, pose.norm(dim=1)
    if name == "k-means":
        c = uniform
        for _ in range(passes):
            c = ((votes * mix(c)).sum(2) / mix(c).norm(dim=1)).softmax(1)
        return squash(mix(c)), squash(mix(c)).norm(dim=1)
    if name == "inverted":
        c = uniform
        for _ in range(passes):
            pose = router.norm(mix(c))
            c = ((votes * pose).sum(2) / math.sqrt(dim)).softmax(1)
        return pose, router.read_out(pose)[:, 0].sigmoid()
    if name == "slot-attention":
        cell, slots = torch.nn.GRUCell(dim, dim).double(), router.start
        cell.weight_ih, cell.bias_ih = router.from_update.weight, router.from_update.bias
        cell.weight_hh, cell.bias_hh = router.from_slot.weight, router.from_slot.bias
        for _ in range(passes):
            c = ((votes * router.query(slots)).sum(2) / math.sqrt(dim)).softmax(1)
            slots = cell(mix(c / (c.sum(0) + 1e-6)), slots)
            slots = slots + router.mlp(slots)
        return slots, router.read_out(slots)[:, 0].sigmoid()
    if name == "dynamic":
        b = 0 * uniform
        for _ in range(passes):
            pose = squash(mix(b.softmax(1)))
            b = b + (votes * pose).sum(2)
        return pose, pose.norm(dim=1)
    c = {
        "none": lambda: uniform,
        "static": lambda: uniform + router.prior,
        "graph": lambda: (votes * router.query).sum(2).softmax(0) / parents,
        "self": lambda: (u[..., None] * router.gate).sum(1).softmax(1),
        "attention": lambda: (torch.einsum("ijd,hjd->ij", votes, votes) / math.sqrt(dim)).softmax(1) + router.prior,
    }[name]()
    return squash(mix(c)), squash(mix(c)).norm(dim=1)


@every_router
@both_paths
def test_routers_follow_their_papers(name, votes_type):
    router = perturbed(name, votes_type=votes_type)
    u = children_for(router)
    out, tolerance = (
        router(u),
        {"rtol": 0, "atol": 1e-5} if name in ("vb", "heinsen") else {},
    )  # `moments` adds 1e-6 to a mass
    for image in range(2):
        torch.testing.assert_close(
            (out.pose[image], out.presence[image]), by_the_book(name, router, u[image]), **tolerance
        )


def test_self_routing_as_its_authors_have_it_reads_presence_from_the_couplings_alone():
    router = perturbed("self", mean_coupling=True)
    (u,) = children_for(router, 1)
    c, a = ((u[..., None] * router.gate).sum(1) + router.bias).softmax(1), u.norm(dim=1, keepdim=True)
    pose = torch.einsum("ij,ik,ikjd->jd", c * a / (c * a).sum(0), u, router.weight)
    found = router(u[None])
    torch.testing.assert_close((found.pose[0], found.presence[0]), (pose, (c * a).sum(0) / a.sum()), atol=1e-5, rtol=0)


def test_inverted_starts_from_its_authors_passes_and_weights():
    settings = resolve({"router": "inverted"})
    router = capsbench.make_router("inverted", 400, 8, 8, 16, **settings.options)
    assert router.options.iterations == 2 and router.weight.std().item() == pytest.approx(0.05, rel=0.02)


def test_graph_can_sum_over_the_positions_as_the_others_do():
    summed, none = (capsbench.make_router(n, 12, 3, 8, 16, types=2, **o) for n, o in SUMMED_AND_NONE)
    none.weight.data, summed.query.data = summed.weight.data, 0 * summed.query.data
    u = children_for(none).float()
    torch.testing.assert_close(summed(u), none(u))


@both_paths
def test_the_main_routers_give_what_a_hand_calculation_gives(votes_type):
    """Two children of length 0.5 vote (1, 1) and (1, -1) for two parents of one dimension."""
    attended = 2 / (1 + math.exp(-2))
    cost = 0.01 * 0.05 * 0.5 * math.log(1.01 / 0.01) / 4
    expected = {"none": [0.5, 0], "attention": [attended**2 / (1 + attended**2), 0]}
    expected["em"] = [1 / (1 + math.exp(-cost)), 1 / (1 + math.exp(cost))]
    for name, presence in expected.items():
        router = capsbench.make_router(name, 2, 2, 1, 1, **({"iterations": 1} if name == "em" else {})).double()
        router.weight.data = torch.tensor([[2.0, 2], [2, -2]]).double().view(2, 1, 2, 1)
        found = router.route_with(votes_type, torch.full((1, 2, 1), 0.5).double()).presence
        assert found[0].tolist() == pytest.approx(presence, abs=1e-6)


@pytest.mark.skipif("CAPSBENCH_ROUTING_CASES" not in os.environ, reason="needs $CAPSBENCH_ROUTING_CASES")
@both_paths
def test_routers_match_the_outputs_of_an_independent_implementation(votes_type):
    cases = json.loads(Path(os.environ["CAPSBENCH_ROUTING_CASES"]).read_text())
    u, weight = (torch.tensor(cases[name], dtype=torch.float64) for name in ("u", "weight"))
    assert cases["cases"]
    for case in cases["cases"]:
        options = {"iterations": case["iterations"]} if case["iterations"] else {}
        router = capsbench.make_router(case["router"], children=7, parents=3, in_dim=3, out_dim=4, **options).double()
        router.weight.data = weight
        expected = [torch.tensor(case[name], dtype=torch.float64) for name in ("pose", "presence")]
        torch.testing.assert_close(list(router.route_with(votes_type, u)), expected, rtol=0, atol=1e-9)


AUTHORS = json.loads(Path(__file__).with_name("authors.json").read_text())


@both_paths
@pytest.mark.parametrize("case", AUTHORS["cases"], ids=lambda case: case["router"])
def test_routers_give_what_their_authors_code_gave(case, votes_type):
    router = capsbench.make_router(case["router"], 8, 3, 3, 4, types=2, grid=(2, 2), **case["options"]).double()
    state = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["state"].items()}
    assert state.keys() == dict(router.named_parameters()).keys()
    router.load_state_dict(state, strict=False)  # a batch norm keeps its starting statistics
    found = router.eval().route_with(votes_type, torch.tensor(AUTHORS["u"]).double())
    expected = [torch.tensor(case[name]).double() for name in ("pose", "presence")]
    torch.testing.assert_close(list(found), expected, rtol=0, atol=3e-4 if case["router"] == "heinsen" else 1e-6)


@given(st.sampled_from(ROUTERS), *[st.integers(1, 6)] * 5, st.booleans(), st.booleans())
def test_tuned_equals_plain_at_any_size(name, batch, positions, parents, in_dim, out_dim, zero_logit, shared):
    options = {"types": 2, "zero_logit": zero_logit, "shared_weights": shared}
    router = perturbed(name, 2 * positions, parents, in_dim, out_dim, **options)
    u = children_for(router, batch).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("capsbench.kernels.tiles.CPU_TILE", 100)
        outs = [router.route_with(votes_type, u) for votes_type in (FusedVotes, Votes)]
        grads = [torch.autograd.grad(o.pose.sin().sum() + o.presence.sum(), [u, *router.parameters()]) for o in outs]
    torch.testing.assert_close((*outs[0], *grads[0]), (*outs[1], *grads[1]), rtol=1e-6, atol=1e-6)


@both_paths
@pytest.mark.parametrize(
    ("passes", "lengths"), [(1, (0.555556, 0.2)), (2, (0.643933, 0.192269)), (3, (0.715819, 0.183882))]
)
def test_fault_1_softmax_is_over_parents_and_passes_are_counted_in_all(votes_type, passes, lengths):
    router = perturbed("dynamic", 3, 2, 1, 2, votes_type, iterations=passes)
    router.weight.data = torch.tensor([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]]]).double()[:, None]
    u = torch.ones(1, 3, 1).double()
    assert router(u).presence[0].tolist() == pytest.approx(lengths, abs=1e-6)
    assert len(watch_couplings(router, u)[1]) == passes


@pytest.mark.parametrize("name", [name for name in ROUTERS if name not in ("graph", "max-min")])
def test_fault_1_each_childs_couplings_sum_to_one(name):
    router = perturbed(name)
    passes = watch_couplings(router, children_for(router))[1]
    assert passes
    for c in passes:
        torch.testing.assert_close(c.sum(2), torch.ones(2, 7).double())


@every_router
@both_paths
def test_fault_2_an_image_alone_equals_it_among_others(name, votes_type):
    router = perturbed(name, votes_type=votes_type).float()
    u = children_for(router, 8).float()
    torch.testing.assert_close([x[3:4] for x in router(u)], list(router(u[3:4])), rtol=0, atol=1e-5)


def test_fault_3_squash_is_finite():
    zero = torch.zeros(2, requires_grad=True)
    squash(zero).sum().backward()
    assert squash(zero).tolist() == [0, 0] and zero.grad.isfinite().all()
    assert squash(torch.tensor([3.0, 4])).tolist() == pytest.approx([0.576923, 0.769231], abs=1e-6)
    assert squash(torch.tensor([300.0, 400]).half()).tolist() == pytest.approx([0.6, 0.8], abs=1e-3)


def test_fault_4_squashing_one_capsule_leaves_the_others():
    before = torch.randn(2, 5, 8)
    after = before.clone()
    after[1, 2] *= 3
    assert (squash(before) != squash(after)).any(2).nonzero().tolist() == [[1, 2]]


@both_paths
@pytest.mark.parametrize("passes", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("options", [{}, {"centre": False, "temperature": 0.0025, "variance_floor": 5e-4}])
def test_fault_11_em_is_finite_on_identical_votes_and_on_zero(votes_type, passes, scale, options):
    router = capsbench.make_router("em", 50, 10, iterations=passes, **options)
    router.weight.data[:] = router.weight.data[0].clone()
    u = (scale * squash(torch.ones(2, 50, 8))).requires_grad_()
    out = router.route_with(votes_type, u)
    grads = torch.autograd.grad(out.pose.sum() + out.presence.square().sum(), [u, *router.parameters()])
    assert all(tensor.isfinite().all() for tensor in (*out, *grads))


@both_paths
def test_fault_12_em_ignores_a_child_whose_pose_is_zero(votes_type):
    small, large = perturbed("em", 7, votes_type=votes_type), perturbed("em", 8, votes_type=votes_type)
    large.load_state_dict(small.state_dict() | {"weight": torch.cat([small.weight, large.weight[:1]])})
    u = children_for(small)
    torch.testing.assert_close(large(torch.cat([u, 0 * u[:, :1]], dim=1)), small(u))


def test_em_variance_does_not_cancel_in_float32():
    u = squash(1 + 1e-3 * torch.randn(2, 200, 8))
    weight = 30 * torch.randn(1, 8, 3, 16).expand(200, -1, -1, -1)  # votes near 30, a few hundredths apart
    activation = u.norm(dim=2)
    exact = Votes(u.double(), weight.double()).moments(activation.double())[2]
    torch.testing.assert_close(FusedVotes(u, weight).moments(activation)[2].double(), exact, rtol=1e-2, atol=0)


@every_router
@both_paths
def test_fault_18_gradients_flow_through_every_pass(name, votes_type):
    router = perturbed(name, 4, 3, 2, 3, votes_type)
    inputs = children_for(router).requires_grad_(), router.weight
    assert torch.autograd.gradcheck(lambda u, w: torch.func.functional_call(router, {"weight": w}, u), inputs)


@pytest.mark.parametrize("name", ["dynamic", "attention", "em", "inverted"])
def test_fault_18_detaching_keeps_outputs_and_changes_gradients(name):
    routers = perturbed(name), perturbed(name, detach=True), perturbed(name, detach=True, votes_type=Votes)
    u = children_for(routers[0])
    whole, detached, plain = (router(u) for router in routers)
    grads = [
        torch.autograd.grad(o.pose.sin().sum(), r.weight)[0]
        for o, r in zip((whole, detached, plain), routers, strict=True)
    ]
    torch.testing.assert_close(whole, detached)
    torch.testing.assert_close(grads[1], grads[2])
    assert not torch.allclose(grads[0], grads[1], atol=1e-4)


def test_the_zero_logit_takes_one_share():
    router = perturbed("none", zero_logit=True)
    u = children_for(router)
    torch.testing.assert_close(router(u).pose, squash(torch.einsum("bik,ikjd->bjd", u, router.weight) / 4))


def test_shared_weights_make_positions_interchangeable():
    router = perturbed("dynamic", children=6, types=2, shared_weights=True)
    u = children_for(router)
    assert router.weight.shape == (2, 3, 3, 4)
    torch.testing.assert_close(router(u.roll(2, dims=1)), router(u))
    assert not torch.allclose(router(u.roll(1, dims=1)).pose, router(u).pose)


@every_router
def test_routers_stay_in_float32_under_autocast(name):
    router = capsbench.make_router(name, 12, 3).eval()
    u = squash(torch.randn(2, 12, 8)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = router(u)
    torch.testing.assert_close(out, router(u.float()))


@pytest.mark.parametrize("name", ["dynamic", "em"])
def test_the_fused_pass_compiles_into_one_graph(name):
    router = perturbed(name)
    u = children_for(router).requires_grad_()
    outs = router(u), torch.compile(router, backend="aot_eager", fullgraph=True)(u)
    torch.testing.assert_close(*([*out, *torch.autograd.grad(out.presence.sum(), [u, router.weight])] for out in outs))


@pytest.mark.parametrize("name", ["dynamic", "attention", "em", "self"])
def test_the_tuned_path_never_holds_the_votes(name):
    from capsbench.training.measuring import peak_bytes

    router, u = capsbench.make_router(name, 512, 40), squash(torch.randn(128, 512, 8)).requires_grad_()
    votes = 4 * 128 * 512 * 40 * 16
    assert peak_bytes(lambda: router(u).presence.sum().backward(), CPU) < votes / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "dinamic"}, "Did you mean 'dynamic'"),
        ({"name": "none", "iterations": 3}, "no option 'iterations'"),
        ({"name": "em", "iterations": 0}, "iterations cannot be 0"),
        ({"name": "em", "iterations": True}, "not a switch"),
        ({"name": "em", "types": 5}, "multiple of types"),
    ],
)
def test_make_router_names_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        capsbench.make_router(arguments.pop("name"), children=12, parents=3, **arguments)
