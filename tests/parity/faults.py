"""A plugin of cells and optimizers that are wrong on purpose, most of them in graph mode only."""

import os

import mstrain
from mstrain import Parameter, context, nn, ops
from mstrain.models.resnet import ResNet20


def in_graph():
    return context.get_context("mode") == context.GRAPH_MODE


@mstrain.register
class Faulty(nn.Cell):
    """The identity, but for its fault."""

    def __init__(self, fault: str = "none", size: float = 0.005, everywhere: bool = False):
        super().__init__()
        self.fault, self.size, self.everywhere = fault, size, everywhere
        self.calls = Parameter(0.0, requires_grad=False)

    def construct(self, x):
        self.calls.set_data(self.calls.astype(mstrain.int32) + 1)
        if self.fault == "none" or not (self.everywhere or in_graph()):
            return x
        match self.fault:
            case "forward":
                return x * (1 + self.size)
            case "gradient":
                return x + (x - ops.stop_gradient(x)) * self.size
            case "detached":
                return ops.stop_gradient(x)
            case "from step 4":
                return ops.where(self.calls >= 4, x * (1 + self.size), x)
            case "eval":
                return x if self.training else x * (1 + self.size)
            case "nan":
                return x * float("nan")
            case "dtype":
                return x.astype(mstrain.float16).astype(x.dtype)
            case "raise":
                raise ZeroDivisionError("planted")
            case "die":
                os._exit(7)


@mstrain.register
class StraightThrough(nn.Cell):
    surrogate_gradient = True

    def construct(self, x):
        return x + ops.stop_gradient(x.tanh() - x)


@mstrain.register
class Scale(nn.Cell):
    def __init__(self, by: float):
        super().__init__()
        self.by = by

    def construct(self, x):
        return x * self.by


@mstrain.register
class FaultyResNet(ResNet20):
    """ResNet-20 with a Faulty cell, `layer2.1.bn1.1`, in its middle."""

    def __init__(self, num_classes: int, in_channels: int, fault: str = "none"):
        super().__init__(num_classes, in_channels)
        self.layer2[1].bn1 = nn.SequentialCell(self.layer2[1].bn1, Faulty(fault))
        self.layer2 = self.layer2  # names the new cells by their whole paths


@mstrain.register
class FaultyMomentum(nn.Momentum):
    """Steps too far on one weight."""

    def __init__(self, params, learning_rate, weight: str, size: float = 0.01):
        super().__init__(params, learning_rate)
        self.weight, self.size = weight, size

    def apply(self, updates):
        factor = 1 + self.size * in_graph()
        super().apply(
            [
                each._replace(rate=each.rate * factor)
                if each.parameter.name == self.weight
                else each
                for each in updates
            ]
        )


@mstrain.register
class ListedSlots(nn.Optimizer):
    """Healthy, but it keeps its state where no cell looks for members."""

    def __init__(self, params, learning_rate):
        super().__init__(learning_rate, params)
        self.sums = [Parameter(ops.zeros_like(each)) for each in self.parameters]

    def apply(self, updates):
        for update in updates:
            total = self.sums[update.position]
            update.descend(total.set_data(total + update.gradient) * update.rate)


@mstrain.register
class FaultyDense(nn.Dense):
    """A fault among arithmetic of its own, whose rounding leaves it room to hide."""

    def __init__(self, in_channels: int, fault: str, size: float):
        super().__init__(in_channels, 8)
        self.fault, self.size = fault, size

    def construct(self, x):
        y, size = super().construct(x), self.size * in_graph()
        return y + (y if self.fault == "forward" else y - ops.stop_gradient(y)) * size


@mstrain.register
class Scaler(nn.Cell):
    """Standardizes each column, by a mean that drifts in graph mode."""

    def __init__(self, drift: float):
        super().__init__()
        self.drift = drift

    def construct(self, x):
        return (x - x.mean(0) * (1 + self.drift * in_graph())) / x.std(0)
