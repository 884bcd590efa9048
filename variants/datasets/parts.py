"""Scenes of overlapping objects, given as their parts. The whole of each part is known, so routing can be scored.

A pose is a similarity of the plane, held as two complex numbers: its turn with its scale, and its place. Child i is
the part of kind i. Its pose is its object's composed with a fixed relation, so the right vote is linear in it.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import RandomState

from capsbench import Dataset, DataSource, Split, Truth, Unfamiliar
from capsbench.data.dataset import Origin

KINDS, CLASSES, OWNERS = 24, 12, 4  # each kind belongs to 4 classes, so each class owns a third of the kinds
SCENES = {"training": 50_000, "validation": 5_000, "test": 10_000}
# How far an object lies from the centre, and a part from its object. Objects overlap, or nearness would part them.
OBJECT_REACH, PART_REACH = 0.7, 0.5
GRID = 1024  # numbers are rounded to this many steps a unit, so that every machine makes the same ones
PAIRS_AT_ONCE = 100_000  # of one class's votes, that the oracle compares


class World(NamedTuple):
    owns: np.ndarray  # bool [classes, kinds]
    turn: np.ndarray  # complex [classes, kinds], as is the next: a part's relation to its whole
    offset: np.ndarray


class Scenes(NamedTuple):
    turn: np.ndarray  # complex [N, kinds], as is the next
    place: np.ndarray
    labels: np.ndarray  # [N, objects]
    wholes: np.ndarray  # [N, kinds]: a class, or -1 for clutter

    def as_split(self) -> Split:
        numbers = _numbers(self.turn, self.place)
        return Split(torch.from_numpy((numbers * GRID).round() / GRID).float(), torch.from_numpy(self.labels).long())


class Parts(DataSource):
    """A subclass makes another rung of the ladder, by changing `difficulty` or `tested_on`."""

    input = "capsules"
    defaults = {"redraw": True}
    # Clutter: the share of real parts that it replaces. Children: the kinds of part, a multiple of 24.
    difficulty = {"objects": 3, "clutter": 0, "noise": 0.05, "children": 24}
    tested_on: dict[str, float] = {}  # where the test scenes differ from the others
    column = 20

    def load(self, data_dir: Path) -> Dataset:
        return self.generate(0)

    def generate(self, seed: int) -> Dataset:
        """A seed's own objects, and scenes of them."""
        streams = [RandomState((5 * seed + n) % 2**32) for n in range(5)]  # its numbers never change
        usual = Parts.difficulty | self.difficulty
        world = make_world(streams[0], kinds := int(usual.pop("children")))
        pieces = kinds // KINDS  # of the training set, to bound the memory that drawing takes
        train = Split.join(
            draw(world, SCENES["training"] // pieces, streams[1], **usual).as_split() for _ in range(pieces)
        )
        validation = draw(world, SCENES["validation"], streams[2], **usual)
        familiar = draw(world, SCENES["test"], streams[3], **usual)
        test = draw(world, SCENES["test"], streams[4], **usual | self.tested_on) if self.tested_on else familiar
        guesses, wholes = oracle(world, test, usual["noise"])
        novel = Unfamiliar(test.as_split().sample, SCENES["test"]) if self.tested_on else None
        return Dataset(
            tuple(map(str, range(CLASSES))),
            train,
            familiar.as_split(),
            validation=validation.as_split(),
            unfamiliar=novel,
            origin=Origin({name: f"its {name} set" for name in SCENES}),
            truth=Truth(*(torch.from_numpy(array).long() for array in (test.wholes, guesses, wholes))),
            world=self.generate,
        )


def make_world(random: RandomState, kinds: int = KINDS) -> World:
    owns = np.zeros((CLASSES, kinds), dtype=bool)
    while len(np.unique(owns, axis=0)) < CLASSES:
        rounds = np.concatenate([random.permutation(kinds) for _ in range(OWNERS)])
        owns = (rounds.reshape(CLASSES, -1, 1) == np.arange(kinds)).any(1)
    return World(owns, *_similarities(random, owns.shape, PART_REACH))


def draw(
    world: World, count: int, random: RandomState, objects: float, clutter: float, noise: float, turns: float = 1
) -> Scenes:
    """`turns` is the share of a whole turn that objects take."""
    children = world.owns.shape[1]
    # With k times the children an object shows sqrt(k) times the parts, as the sum of its stray votes grows too.
    clutter = 1 - (1 - clutter) * (KINDS / children) ** 0.5
    scenes, kinds = np.arange(count)[:, None], np.arange(children)
    labels = random.rand(count, CLASSES).argsort(1)[:, : int(objects)]
    claims = world.owns[labels] * (1 + random.rand(*labels.shape, children))  # [N, objects, kinds]
    winner, is_real = claims.argmax(1), claims.any(1) & (random.rand(count, children) >= clutter)
    # Clutter is a part of any class that owns its kind, from an object of its own, so it looks like any other part.
    owners = world.owns.T.nonzero()[1].reshape(children, -1)
    stray = owners[kinds, random.randint(owners.shape[1], size=(count, children))]
    classes = np.where(is_real, labels[scenes, winner], stray)
    source = np.where(is_real, winner, labels.shape[1] + kinds)  # [N, kinds], among the poses below

    poses = _similarities(random, (count, labels.shape[1] + children), OBJECT_REACH, turns)
    turn, place = (numbers[scenes, source] for numbers in poses)
    errors = noise * (random.randn(2, count, children) + 1j * random.randn(2, count, children))
    part = turn * world.turn[classes, kinds] + errors[0], turn * world.offset[classes, kinds] + place + errors[1]
    return Scenes(*part, labels, np.where(is_real, classes, -1))


def oracle(world: World, scenes: Scenes, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The classes and wholes that one finds by knowing the relations, and counting votes that coincide."""
    classes, kinds = np.arange(CLASSES)[:, None], world.owns.nonzero()[1].reshape(CLASSES, -1)
    guesses, wholes = np.zeros_like(scenes.labels), np.zeros_like(scenes.wholes)
    for few in np.array_split(np.arange(len(guesses)), 1 + len(guesses) * kinds.shape[1] ** 2 // PAIRS_AT_ONCE):
        turn = scenes.turn[few][:, kinds] / world.turn[classes, kinds]
        place = scenes.place[few][:, kinds] - turn * world.offset[classes, kinds]
        votes = torch.from_numpy(_numbers(turn, place)).float() / (4 * noise)  # [n, classes, parts, 4]
        nearness = torch.cdist(votes, votes).square_().clamp_(max=50).neg_().exp_()  # exp is slow where it underflows
        support = nearness.sum(3).numpy()  # of each vote, by its class's others
        guesses[few] = (-support.max(2)).argsort(1)[:, : guesses.shape[1]]
        by_kind = np.zeros((len(few), *world.owns.shape))
        by_kind[:, classes, kinds] = support * (guesses[few, :, None] == classes.T).any(1)[..., None]  # of those found
        wholes[few] = by_kind.argmax(1)
    return guesses, wholes


def _numbers(turn: np.ndarray, place: np.ndarray) -> np.ndarray:
    return np.stack([turn.real, turn.imag, place.real, place.imag], axis=-1)


def _similarities(
    random: RandomState, shape: tuple[int, ...], reach: float, turns: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    turn = random.uniform(0.8, 1.2, shape) * np.exp(1j * np.pi * turns * random.uniform(-1, 1, shape))
    return turn, reach * np.sqrt(random.rand(*shape)) * np.exp(2j * np.pi * random.rand(*shape))
