"""The plot of error, and the drawing of a finding's neighbourhood."""

from itertools import combinations

from opblame.service.dashboard.drawings import error_plot, neighbourhood
from opblame.verifier.schema.report import OpResult


def row(node, *inputs, status="agrees", **errors):
    return OpResult(target="onnx", node=str(node), op="Add", status=status, inputs=list(inputs), **errors)


def test_one_guilty_node_among_thousands_stays_in_the_plot():
    rows = [row(number, error=1e-3, allowed=1e-2) for number in range(10_000)]
    rows[7_500] = row("culprit", status="guilty", error=1e-5, allowed=1e-7)
    columns = error_plot.plot(rows).columns
    [guilty] = [column for column in columns if column.worst.node == "culprit"]
    assert 75 < guilty.x < 76
    assert guilty.own < guilty.allowed
    assert sum(column.nodes for column in columns) == len(rows)


def test_greater_errors_are_drawn_higher_and_unknown_ones_not_at_all():
    errors = [0, 5e-324, 1e-7, 1.0, 1.7e308, "nan"]
    plot = error_plot.plot(
        [*(row("a", error=each, accumulated=each) for each in errors), row("b"), row("c", accumulated=1)]
    )
    heights = [column.own for column in plot.columns]
    assert heights[:6] == sorted(set(heights[:6]), reverse=True)
    assert heights[6:] == [None, None]
    assert len(plot.lines) == 2
    assert error_plot.plot([row("unmeasured")]) is None


def test_a_neighbourhood_flows_down_and_counts_what_it_leaves_out():
    rows = [row("far"), row("near", "far"), row("other"), row("bad", "near", "other")]
    rows += [row(number, "bad", "near") for number in range(10)]
    drawing = neighbourhood.Graph(rows).around(["bad"])
    boxes = {box.row.node: box for box in drawing.boxes}
    assert boxes["far"].y < boxes["near"].y == boxes["other"].y < boxes["bad"].y < boxes["0"].y
    assert [name for name, box in boxes.items() if box.blamed] == ["bad"]
    assert drawing.left_out == 7
    assert all(a.y != b.y or abs(a.x - b.x) > neighbourhood.WIDTH for a, b in combinations(drawing.boxes, 2))
    assert all(0 <= box.x <= drawing.width - neighbourhood.WIDTH for box in drawing.boxes)
    assert neighbourhood.Graph(rows).around(["unknown"]) is None
