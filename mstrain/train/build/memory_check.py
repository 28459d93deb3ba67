"""Whether a training step fits in this machine's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from mstrain.config import Config
from mstrain.core import primitives
from mstrain.core.dtypes import FLOATS
from mstrain.core.graph import Graph, Node
from mstrain.core.primitives.elementwise import Cast, Elementwise
from mstrain.errors import TraceError, UsageError
from mstrain.runtime.capture import graph_of
from mstrain.system.resources import swap_bytes, usable_memory
from mstrain.train.build.dry_run import explain_step
from mstrain.train.build.experiment import Experiment
from mstrain.train.build.network import weight_bytes

PRODUCTS = primitives.conv, primitives.contract
ACTIVATION_COPIES, WEIGHT_COPIES = 2, 16
"""Generous allowances for gradients, an optimizer's slots and Winograd's transforms."""


def check_memory(experiment: Experiment) -> None:
    """Go by the compiled step, which takes less than pynative mode does."""
    config = experiment.config
    if config.device != "cpu" or config.parallel is not None:
        return  # a GPU or other ranks need not be here, so their memory is unknown
    try:
        graph = graph_of(experiment.step, *experiment.batch)
    except TraceError:
        return  # only pynative mode can run this network
    memory = int(usable_memory(swap_bytes()))
    if (need := kept_bytes(graph)) <= memory:  # planning a deep network takes seconds
        need = explain_step(experiment, source=False, profile=False).compiled.peak_bytes
    if need > memory:
        raise _too_large(
            config, f"it needs at least {decimal(need)} of the {decimal(memory)} that there are"
        )


def kept_bytes(graph: Graph) -> int:
    """A lower bound on what any plan holds for the backward pass, in whatever order it runs.

    No plan computes a product twice. So one that comes before the forward pass's last product and
    is needed after it is held in between, itself or as an elementwise function of it alone.
    """
    nodes = graph.live_nodes()
    products = [node for node in nodes if node.primitive in PRODUCTS and not node.origin.backward]
    before, after = set(products[-1:]), set(products[-1:])
    for node in reversed(nodes):
        if node in before:
            before.update(node.inputs)
    numbers: dict[object, int] = {}
    number_of: dict[Node, int] = {}  # equal for all that the compiler may find to be the same
    product_of: dict[Node, int] = {}
    sizes: dict[int, int] = {}
    kept: set[int] = set()
    for node in nodes:
        is_given = node.primitive is None and node.constant is None
        key = node if is_given else (node.primitive, node.shape, *map(number_of.get, node.inputs))
        number_of[node] = numbers.setdefault(key, len(numbers))
        whole = {product_of.get(each) for each in node.inputs if each.size == node.size}
        if node in after or not after.isdisjoint(node.inputs):
            after.add(node)
            if isinstance(node.primitive, Elementwise):
                kept.update(each for each in whole if each is not None)
            continue
        passes_on = isinstance(node.primitive, Elementwise | Cast) and node.dtype in FLOATS
        if node.primitive in PRODUCTS and node in before:
            product_of[node] = number_of[node]
        elif passes_on and len(whole) == 1 and (product := whole.pop()) is not None:
            product_of[node] = product
        if node in product_of:
            size = node.size * node.dtype.itemsize
            sizes[product_of[node]] = min(size, sizes.get(product_of[node], size))
    return sum(sizes[each] for each in kept)


@contextmanager
def fitting_memory(experiment: Experiment) -> Iterator[None]:
    """A block that compiles the step, and refuses one that is too large.

    Planning a deep network takes seconds, so only a step that may be near the limit is measured.
    """
    weights = weight_bytes(experiment.objective)
    if ACTIVATION_COPIES * experiment.activation_bytes + WEIGHT_COPIES * weights > usable_memory():
        check_memory(experiment)
    try:
        yield
    except MemoryError:
        raise _too_large(experiment.config, "it needs more than is free") from None


def _too_large(config: Config, need: str) -> UsageError:
    return config.data.entry.location_of("batch_size").error(
        f"a step does not fit in memory: {need}; lower `batch_size`, or make the network smaller"
    )
