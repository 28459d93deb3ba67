"""A plugin of cells that give their own gradients."""

import mstrain
from mstrain import Parameter, context, nn, ops


@mstrain.register
class OwnGradient(nn.Cell):
    """tanh(x * scale). `excess` multiplies its gradient, in graph mode or `everywhere`."""

    def __init__(self, excess: float = 1.0, everywhere: bool = False):
        super().__init__()
        self.excess, self.everywhere = excess, everywhere
        self.scales = [Parameter(ops.ones((8,)) / 2)]

    def construct(self, x):
        return ops.tanh(x * self.scales[0])

    def bprop(self, x, out, dout):
        wrong = self.everywhere or context.get_context("mode") == context.GRAPH_MODE
        return (dout * (1 - out * out) * self.scales[0] * (self.excess if wrong else 1),)
