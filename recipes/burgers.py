"""u_t + u u_x = (0.01 / pi) u_xx on -1 <= x <= 1, 0 <= t <= 1, from u = -sin(pi x), ends at 0."""

import numpy as np

import mstrain
from mstrain import nn, ops
from mstrain.data import Dataset, Source, Split

VISCOSITY = 0.01 / np.pi


def exact(x, t):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angles = np.pi * (x - np.sqrt(4 * VISCOSITY * t) * nodes)
    density = weights * np.exp(-np.cos(angles) / (2 * np.pi * VISCOSITY))
    return -np.average(np.sin(angles), axis=1, weights=density, keepdims=True)


@mstrain.register("burgers")
class Points(Source):
    """Scattered points (x, t) to train on, and a grid with the exact solution to be judged by."""

    def __init__(self, samples: int = 3072):
        self.samples = samples

    def load(self, seed):
        random = np.random.default_rng(seed)
        # Multiples of these two irrationals, modulo 1, leave no gaps as random points do.
        multiples = np.outer(range(self.samples), (0.7548776662, 0.5698402910))
        points = (random.random(2) + multiples) % 1 * (2, 1) - (1, 0)
        points[::4, 0] *= 0.05  # a shock forms at x = 0
        grid = np.stack(np.meshgrid(np.linspace(-1, 1, 256), np.arange(100) / 100), -1)
        grid = grid.reshape(-1, 2)
        unknown = np.zeros((self.samples, 1))
        return Dataset(
            Split(points, unknown), None, test=Split(grid, exact(grid[:, :1], grid[:, 1:]))
        )


@mstrain.register
class BurgersSolution(nn.Cell):
    """u at each point, and how far it is from satisfying the equation there."""

    def __init__(self, network: nn.Cell):
        super().__init__()
        self.network = network

    def solution(self, points):
        """This form meets the initial and boundary conditions, whatever the network gives."""
        x, t = points[:, :1], points[:, 1:]
        features = points * mstrain.Tensor([4.0, 2.0]) - mstrain.Tensor([0.0, 1.0])
        return t * (1 - x * x) * self.network(features) - ops.sin(np.pi * x)

    def construct(self, points):
        slopes = mstrain.grad(self.solution)
        u, du = self.solution(points), slopes(points)
        u_xx = mstrain.grad(lambda points: slopes(points)[:, :1])(points)[:, :1]
        return u, du[:, 1:] + u * du[:, :1] - VISCOSITY * u_xx


@mstrain.register
class MeanSquaredResidual(nn.LossBase):
    def construct(self, u, residual, label):
        return (residual * residual).mean()
