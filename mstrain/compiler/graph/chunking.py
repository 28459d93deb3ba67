"""Compute a very wide product, all that reads it, and its gradients, a chunk of rows at a time.

This is how the logits of a large vocabulary come never to be stored whole, whatever the loss. A
chunk's backward pass follows its forward pass at once, so nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from mstrain.compiler.graph.editing import adding, in_order, readers_of
from mstrain.compiler.graph.materialize import stored
from mstrain.compiler.graph.simplify import simplify
from mstrain.core import primitives as p
from mstrain.core.dtypes import widened
from mstrain.core.graph import Graph, Node
from mstrain.core.scope import scope
from mstrain.core.tensor import Tensor

CHUNK_ELEMENTS = 1 << 22
FEWEST_ROWS = 256
"""Each chunk reads the whole matrix again, which this many rows make up for."""
MOST_CHUNKS = 16
"""Each has kernels of its own to compile."""
WIDENING = 8
"""A product is very wide if it has this many times more columns than terms."""
MOST_PRODUCTS = 3
ROWS = "#"


class NotByRows(Exception):
    """An operation mixes the rows, other than by a sum that ends the computation."""


def in_chunks(graph: Graph) -> Graph:
    changed = False
    for node in list(graph.nodes):
        if rows := _rows_of_wide_product(node):
            try:
                changed |= _Region(graph, node, rows).cut()
            except NotByRows:
                continue
    return simplify(graph) if changed else graph


def _rows_of_wide_product(node: Node) -> int:
    if node.primitive is not p.contract or node.size < 2 * CHUNK_ELEMENTS or node.origin.backward:
        return 0
    rows = node.size // node.shape[-1]
    return rows if node.size >= WIDENING * node.inputs[0].size else 0


class _Region:
    """The values of the product's size that hang together, their readers, and all in between."""

    def __init__(self, graph: Graph, product: Node, rows: int) -> None:
        self.graph, self.product, self.rows = graph, product, rows
        self.readers = readers_of(graph)
        self.wide = _same_size(product, self.readers)
        later = set(self.wide)
        later.update(node for node in graph.nodes if not later.isdisjoint(node.inputs))
        earlier = self.wide | {each for node in self.wide for each in self.readers[node] if each}
        for node in reversed(graph.nodes):
            if node in earlier:
                earlier.update(node.inputs)
        self.nodes = dict.fromkeys(x for x in graph.nodes if x in later and x in earlier)

    def cut(self) -> bool:
        """Put the chunks in the place of the region, if that saves memory."""
        results = [x for x in self.nodes if any(each not in self.nodes for each in self.readers[x])]
        products = sum(node.primitive is p.contract for node in self.nodes)
        if products > MOST_PRODUCTS or not self.wide.isdisjoint(results):
            return False
        sums = [node for node in results if self._sums_rows(node)]
        elements = max([CHUNK_ELEMENTS, *(node.size for node in sums)])
        count = min(self.product.size // elements, self.rows // FEWEST_ROWS, MOST_CHUNKS)
        if count < 2:
            return False
        parts: dict[Node, list[Tensor]] = {node: [] for node in results}
        with adding() as trace:
            for start, stop in pairwise(self.rows * n // count for n in range(count + 1)):
                chunk = self._chunk(slice(start, stop))
                for node, earlier in parts.items():
                    scope.origin = node.origin
                    if node in sums:
                        part = chunk[node].astype(widened(node.dtype))
                        earlier[:] = [stored(reduce(p.add, [*earlier, part]))]
                    else:
                        earlier.append(chunk[node])
            for node, pieces in parts.items():
                whole = p.concat(*pieces, axis=0).reshape(node.shape).astype(node.dtype)
                node.primitive, node.inputs, node.params = p.identity, (trace.node_of(whole),), {}
        first = self.graph.nodes.index(self.product)
        before, after = self.graph.nodes[:first], self.graph.nodes[first:]
        before = [node for node in before if node not in self.nodes]
        self.graph.nodes = in_order([*before, *trace.graph.nodes, *after])
        return True

    def _chunk(self, rows: slice) -> dict[Node, Tensor]:
        """Each node's values for these rows, with one axis for the rows."""
        values: dict[Node, Tensor] = {}
        for node in self.nodes:
            scope.origin = node.origin
            if any(x in self.nodes and self._sums_rows(x) for x in node.inputs):
                raise NotByRows
            values[node] = self._computed(node, values, rows)
        return values

    def _computed(self, node: Node, values: Mapping[Node, Tensor], rows: slice) -> Tensor:
        def part(x: Node, shape: Sequence[int], leading: int) -> Tensor:
            """The rows of `x`, as it broadcasts to the first `leading` axes of `shape`."""
            own = (1,) * (len(shape) - len(x.shape)) + x.shape
            if x in values and prod(own[:leading]) != self.rows:
                raise NotByRows
            if x in values or prod(own[:leading]) == 1:
                return values.get(x, Tensor.wrap(x)).reshape(-1, *own[leading:])
            whole = Tensor.wrap(x).broadcast_to((*shape[:leading], *own[leading:]))
            return whole.reshape(-1, *own[leading:])[rows]

        primitive, source = node.primitive, node.inputs[0] if node.inputs else node
        if primitive is p.contract:
            labels = p.Equation.parse(node.params["equation"])
            leading = labels.left[: self._leading(source)]
            if any(set(leading) & set(term) and not term.startswith(leading) for term in labels):
                raise NotByRows
            factors = [
                part(x, x.shape, len(leading)) if term.startswith(leading) else self._whole(x)
                for x, term in zip(node.inputs, labels, strict=False)
            ]
            return p.contract(*factors, equation=str(labels).replace(leading, ROWS))
        if isinstance(primitive, p.Reduction):
            count = self._leading(source)
            axes = {max(axis - count + 1, 0) for axis in node.params["axes"]}
            if 0 in axes and not self._sums_rows(node):
                raise NotByRows
            params = {**node.params, "axes": tuple(sorted(axes))}
            return primitive(part(source, source.shape, count), **params)
        count = self._leading(node)
        shape = rows.stop - rows.start, *node.shape[count:]
        if primitive is p.reshape:
            return part(source, source.shape, self._leading(source)).reshape(shape)
        operands = tuple(part(x, node.shape, count) for x in node.inputs)
        if primitive is p.broadcast:
            return operands[0].broadcast_to(shape)
        if primitive is p.cast or isinstance(primitive, p.Elementwise):
            return primitive.apply(operands, dict(node.params)).broadcast_to(shape)
        raise NotByRows

    def _whole(self, node: Node) -> Tensor:
        if node in self.nodes:
            raise NotByRows
        return Tensor.wrap(node)

    def _leading(self, node: Node) -> int:
        """How many of the node's first axes count the rows."""
        counts = list(accumulate(node.shape, mul))
        if self.rows not in counts:
            raise NotByRows
        return counts.index(self.rows) + 1

    def _sums_rows(self, node: Node) -> bool:
        if node.primitive is p.reduce_sum:
            return prod(node.shape[: self._leading(node.inputs[0])]) == 1
        if node.primitive is not p.contract:
            return False
        labels = p.Equation.parse(node.params["equation"])
        return labels.left[0] in labels.summed


def _same_size(product: Node, readers: Mapping[Node, Sequence[Node | None]]) -> set[Node]:
    """The values of the product's size that are linked to it, but not through another product."""
    found, waiting = {product}, [product]
    while waiting:
        node = waiting.pop()
        for other in *readers[node], *(() if node is product else node.inputs):
            is_like = other and other.size == product.size and other not in found
            if is_like and other and other.primitive not in (None, p.contract):
                found.add(other)
                waiting.append(other)
    return found
