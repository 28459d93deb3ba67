"""L-BFGS against known minima, and against the dense update that it abbreviates."""

from pathlib import Path

import numpy as np
import pytest

import mstrain
from mstrain import Parameter, Tensor, nn
from mstrain.errors import UsageError


class Valley(nn.Cell):
    """Rosenbrock's function, which is least at (1, 1)."""

    def __init__(self):
        super().__init__()
        self.x, self.y = Parameter(-1.2), Parameter(1.0)

    def construct(self):
        return 100 * (self.y - self.x**2) ** 2 + (1 - self.x) ** 2


def test_it_finds_the_minimum_and_stays_there(mode):
    valley = Valley()
    step = nn.TrainOneStepCell(valley, nn.LBFGS(valley.trainable_params(), history=5))
    losses = [float(step()) for _ in range(120)]
    assert max(losses[80:]) < 1e-9
    assert [float(valley.x), float(valley.y)] == pytest.approx([1, 1], abs=1e-4)


def test_its_direction_is_that_of_the_last_dense_updates():
    rng = np.random.default_rng(0)
    curvature, x = np.diag(np.linspace(0.5, 1.5, 6)), Parameter(rng.normal(size=6) / 4)
    optimizer, points = nn.LBFGS([x], history=3), []
    for _ in range(7):  # so mild a bowl accepts every first trial
        points.append(x.asnumpy())
        optimizer([Tensor(curvature @ points[-1])])
    moves = np.diff(points, axis=0)[-3:]
    changes = moves @ curvature
    inverse = np.eye(6) * (moves[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for move, change in zip(moves, changes, strict=True):
        shear = np.eye(6) - np.outer(move, change) / (move @ change)
        inverse = shear @ inverse @ shear.T + np.outer(move, move) / (move @ change)
    np.testing.assert_allclose(x.asnumpy() - points[-1], -inverse @ curvature @ points[-1])


def test_a_config_with_several_batches_is_refused(tmp_path):
    config = Path(__file__).parents[3] / "configs/digits.yaml"
    with pytest.raises(UsageError, match="same data at every step"):
        mstrain.run(config, "optimizer={type: LBFGS}", out=tmp_path / "run")
