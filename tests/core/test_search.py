"""The search for groups, against a made-up runtime that fails wherever it can fuse certain nodes."""

import math
from itertools import count, pairwise
from random import Random
from types import SimpleNamespace

import pytest

from opblame.verifier.blame import search as searching
from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.search import Budget, Search, shrink
from opblame.verifier.graph.structure import Graph, Node
from tests.core.arrays import names


def graph_from(reads, outputs):
    """`reads` gives each node's inputs. A node is named like its one output."""
    nodes = [Node(name, "Op", tuple(inputs), (name,), at) for at, (name, inputs) in enumerate(reads.items())]
    return Graph(nodes, [], list(outputs))


def chain(length):
    return graph_from({f"n{at}": [f"n{at - 1}" if at else "x"] for at in range(length)}, [f"n{length - 1}"])


class Fusing:
    """A fault is some names. It shows where all are in the piece, and only the last is exposed."""

    def __init__(self, graph, *faults, seconds=math.inf):
        self.faults, self.builds, self.units = faults, [], graph.units(graph.producer)
        self.search = Search(Joiner(graph, self.units), self.build, Budget(seconds))

    def build(self, piece):
        self.builds.append(piece)
        return next((fault for fault in self.faults if self.shows(fault, piece)), None)

    @staticmethod
    def shows(fault, piece):
        *inner, last = fault.split()
        return {*inner, last} <= {node.name for node in piece.nodes} and set(inner).isdisjoint(piece.outputs)

    def groups(self):
        return list(self.search.groups(self.units))

    def found(self):
        return sorted(names(group.piece.nodes) for group in self.groups())


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda items: 7 in items, [7]),
        (lambda items: {0, 9} <= set(items), [0, 9]),
        (lambda items: {2, 3, 8} <= set(items), [2, 3, 8]),
        (lambda items: len(items) == 10, list(range(10))),
        (lambda items: True, [9]),
        # 1 can go only once 8 has gone.
        (lambda items: 4 in items and (8 not in items or 1 in items), [4]),
    ],
)
def test_shrinking_keeps_what_is_needed_in_order(fails, smallest):
    assert shrink(range(10), fails) == smallest


def test_whatever_fails_no_single_item_of_the_result_can_go():
    for seed in range(100):

        def fails(items, seed=seed):
            return len(items) == 8 or Random(f"{seed} {items}").random() < 0.3

        kept = shrink(range(8), fails)
        assert fails(kept)
        assert len(kept) == 1 or not any(fails(kept[:at] + kept[at + 1 :]) for at in range(len(kept)))


FORK = graph_from({"a": "x", "b": "a", "c": "a", "d": "bc", "e": "d", "unread": "x"}, "de")


@pytest.mark.parametrize(
    ("inside", "inputs", "outputs"),
    [
        ("a b", "x", "a b"),
        ("a b c", "x", "b c"),
        ("b c d", "a", "d"),
        ("a b c d e", "x", "d e"),
        ("b e", "a d", "b e"),
        ("unread", "x", "unread"),
    ],
)
def test_a_joined_piece_exposes_only_its_boundary(inside, inputs, outputs):
    units = FORK.units(FORK.producer)
    piece = Joiner(FORK, units).join([unit for unit in units if unit.outputs[0] in inside.split()])
    assert (names(piece.nodes), " ".join(piece.inputs), " ".join(piece.outputs)) == (inside, inputs, outputs)


@pytest.mark.parametrize(
    "faults",
    [["n0 n1"], ["n10 n11"], ["n5"], ["n3 n4 n5 n6"], ["n1 n2", "n3 n4"], ["n0", "n2 n3", "n7 n8 n9"]],
    ids=", ".join,
)
def test_each_fault_in_a_chain_is_one_group(faults):
    runtime = Fusing(chain(12), *faults)
    groups = runtime.groups()
    assert [(names(group.piece.nodes), group.symptom, group.smallest) for group in groups] == [
        (fault, fault, True) for fault in faults
    ]
    assert not runtime.search.unfinished
    assert len(set(runtime.builds)) == len(runtime.builds), "a piece was built twice"


def test_a_clean_graph_takes_one_build():
    runtime = Fusing(chain(12))
    assert (runtime.groups(), len(runtime.builds)) == ([], 1)


def test_a_reader_that_would_expose_the_inner_tensor_belongs_to_the_group():
    assert Fusing(FORK, "a b").found() == ["a b c"]


def test_a_tensor_that_the_model_exposes_is_never_fused():
    assert Fusing(FORK, "d e").found() == []


@pytest.mark.parametrize("at", [0, 200, 510])
def test_the_builds_grow_with_the_logarithm_of_the_size(at):
    runtime = Fusing(chain(512), f"n{at} n{at + 1}")
    assert runtime.found() == [f"n{at} n{at + 1}"]
    assert len(runtime.builds) <= 2 * math.log2(512)


def test_right_copies_of_a_group_cost_few_builds():
    runtime = Fusing(chain(512), "n10 n11", "n400 n401")
    assert runtime.found() == ["n10 n11", "n400 n401"]
    assert len(runtime.builds) <= 5 * math.log2(512)


def test_a_group_far_apart_in_the_file_is_found_through_its_edges():
    others = {f"n{at}": ["x"] for at in range(254)}
    runtime = Fusing(graph_from({"first": ["x"], **others, "last": ["first"]}, [*others, "last"]), "first last")
    assert runtime.found() == ["first last"]
    assert len(runtime.builds) <= 2 * math.log2(256)


@pytest.mark.parametrize("seconds", range(16))
def test_with_little_time_the_group_still_fails_and_nothing_is_called_clean(seconds, monkeypatch):
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=count().__next__))  # A second for each test.
    runtime = Fusing(chain(16), "n2 n3", "n9 n10", seconds=seconds)
    groups = runtime.groups()
    assert groups
    for group in groups:
        assert runtime.shows(group.symptom, group.piece)
        assert not group.smallest or names(group.piece.nodes) == group.symptom
    covered = all(any(runtime.shows(fault, group.piece) for group in groups) for fault in runtime.faults)
    assert covered or runtime.search.unfinished
    assert groups[-1].smallest or runtime.search.budget.spent


@pytest.mark.parametrize(("seconds", "builds", "unfinished"), [(0, 1, False), (1, 2, True), (3, 4, True)])
def test_no_build_is_started_once_the_time_is_spent(seconds, builds, unfinished, monkeypatch):
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=count().__next__))
    runtime = Fusing(chain(64), "n2 n3", "n60 n61", seconds=seconds)
    (group,) = runtime.groups()
    assert (group.smallest, len(runtime.builds), runtime.search.unfinished) == (False, builds, unfinished)


def random_case(random):
    """A random graph, and faults that share no node. Each is a path whose inner tensors have one reader."""
    size = random.randint(2, 30)
    free, faults = random.sample(range(size), size), []
    for length in (random.randint(1, 4) for _ in range(random.randint(0, 3))):
        if len(free) >= length:
            faults.append([f"n{at}" for at in sorted(free.pop() for _ in range(length))])
    inner = {after: [before] for fault in faults for before, after in pairwise(fault)}
    hidden = {name for fault in faults for name in fault[:-1]}
    reads = {}
    for name in (f"n{at}" for at in range(size)):
        visible = [other for other in ["x", *reads] if other not in hidden]
        reads[name] = sorted({*inner.get(name, []), *random.choices(visible, k=random.randint(1, 2))})
    unread = reads.keys() - {name for inputs in reads.values() for name in inputs}
    return graph_from(reads, sorted(unread)), [" ".join(fault) for fault in faults]


def test_in_random_graphs_every_planted_group_is_found_and_no_other_node():
    for seed in range(150):
        graph, faults = random_case(Random(seed))
        assert Fusing(graph, *faults).found() == sorted(faults), f"seed {seed}"
