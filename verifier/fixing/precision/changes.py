"""What a search did, as the changes of a fix."""

from collections.abc import Sequence

from opblame.verifier.fixing.editing import drawn
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.schema.fix import Change


def change(rewrite: str, summary: str, nodes: Sequence[Node], exact: bool = False) -> Change:
    paths, kinds = [node.path for node in nodes], [node.op for node in nodes]
    return Change(kind="precision", rewrites=[rewrite], summary=summary, nodes=paths, ops=kinds, exact=exact)


def kept_in_float32(source: Graph, nodes: Sequence[Node], result: Graph) -> list[Change]:
    """None, or one. Its drawing has the nodes, and afterwards those beside them too, such as casts."""
    if not nodes:
        return []
    names = {node.name for node in nodes}
    twins = [node for node in result.nodes if node.name in names]
    near = {name for node in twins for name in (*node.inputs, *node.outputs)}
    after = [node for node in result.nodes if not near.isdisjoint((*node.inputs, *node.outputs))]
    made = change("keep_float32", "kept in float32", nodes)
    made.before = drawn([node.proto for node in nodes], source.weights)
    made.after = drawn([node.proto for node in after], result.weights)
    return [made]
