"""The evidence measures the couplings that a router really uses, or says that it could not."""

import math

import pytest
import torch

import capsbench
from capsbench import Capsules, Router, Shape, squash
from capsbench.probes.evidence import gather_evidence
from capsbench.records.schema import Record, parse
from capsbench.routing.couplings import UniformVotes, hides_couplings, watch_couplings

from helpers import ROUTERS, fake_record, report_of, trained


def logits(votes):
    return 5 * torch.einsum("bijd,bjd->bij", votes.dense(), squash(votes.uniform()))


def sinkhorn(c):
    c = c / c.sum(1, keepdim=True)
    return c / c.sum(2, keepdim=True)


def router_of(weigh):
    class Own(Router):
        def route(self, votes):
            return Capsules.from_pose(squash(weigh(votes)))

    return Own(Shape(6, 4, 8, 16), Router.Options(weight_std=0.5))


def children():
    return squash(torch.randn(3, 6, 8))


@pytest.mark.parametrize("start", [lambda votes: logits(votes).softmax(2), lambda votes: votes.couple(logits(votes))])
def test_couplings_given_to_weighted_are_the_ones_that_are_seen_and_forced_uniform(start):
    used, u = [], children()
    router = router_of(lambda votes: used.append(sinkhorn(start(votes))) or votes.weighted(used[-1]))
    uniform, last = watch_couplings(router, u)[1]
    torch.testing.assert_close((uniform, last), (torch.full((3, 6, 4), 0.25), used[0]))
    assert not hides_couplings(router, u)
    torch.testing.assert_close(
        router.route_with(UniformVotes, u).pose, squash(UniformVotes(u, router.weight).uniform())
    )


@pytest.mark.parametrize(
    ("weigh", "hides"),
    [
        (lambda v: (v.couple(logits(v))[..., None] * v.dense()).sum(1), False),
        (lambda v: (sinkhorn(v.couple(logits(v)))[..., None] * v.dense()).sum(1), True),
        (lambda v: torch.einsum("bij,bijd->bjd", logits(v).softmax(2), v.dense()), True),
        (lambda v: torch.einsum("bij,bik,ikjd->bjd", logits(v).softmax(2), v.u, v.weight), True),
        (lambda v: v.agree(v.dense().amax(1)) / v.weight.shape[2], False),
    ],
)
def test_a_router_that_weighs_the_votes_itself_is_found_out(weigh, hides):
    assert hides_couplings(router_of(weigh), children()) == hides


@pytest.mark.parametrize("name", [name for name in ROUTERS if name != "hough"])  # it has none
def test_no_built_in_router_hides_its_couplings(name):
    assert not hides_couplings(capsbench.make_router(name, 6, 4), children())


def test_the_evidence_holds_the_true_entropy_or_none():
    run = trained(router="none")
    scenes, sharp = run.splits.test.sample(10), torch.eye(10)[0] * 0.7 + 0.03
    found = []
    for c in (sharp, sharp - 0.1):
        run.network.router.route = lambda v, c=c: Capsules.from_pose(squash(v.weighted(c.expand(*v.u.shape[:2], -1))))
        found.append(gather_evidence(run.evaluator, scenes))
    assert found[0].coupling_entropy == pytest.approx([torch.special.entr(sharp).sum().item() / math.log(10)])
    assert (found[1].couplings_seen, found[1].coupling_entropy, found[1].uniform_accuracy) == (False, [], None)


@pytest.mark.parametrize(
    ("seen", "version", "shown"), [(True, 4, "1.000, 0.900"), (False, 4, "not measured"), (None, 1, "not measured")]
)
def test_the_report_says_when_couplings_were_not_measured(seen, version, shown):
    record = fake_record()
    record.settings = record.settings.model_copy(update={"router_source": "votes.weighted(c)"})
    record.evidence.couplings_seen, record.format_version = seen, version
    record = parse(Record, record.model_dump_json(), "a test")
    (table,) = (table for table in report_of([record]).tables if table.name == "routing-standard")
    assert table.rows[0][2].text == shown
