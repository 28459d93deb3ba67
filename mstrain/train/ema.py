"""An exponential moving average of a network's weights and statistics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mstrain import nn
from mstrain.core import Parameter, ParameterTuple, Tensor, primitives
from mstrain.core.dtypes import float32, widened
from mstrain.core.scope import scope


class MovingAverage(nn.Cell):
    """Each call moves the averages towards the variables.

    Call n keeps min(decay, n / (n + 9)) of the average, so that the initial weights are soon
    forgotten in a run that is short for its decay.
    """

    def __init__(self, variables: Sequence[Parameter], decay: float) -> None:
        super().__init__(auto_prefix=False)
        self.decay = decay
        self.updates = Parameter(np.int32(0), "updates", requires_grad=False)
        self.averages = ParameterTuple(_copy_of(each) for each in variables)
        self._pairs = tuple(zip(variables, self.averages, strict=True))

    def construct(self) -> None:
        with scope.changed(precision=None):
            calls = self.updates.set_data(self.updates + 1).astype(float32)
            share = primitives.maximum(9 / (calls + 9), 1 - self.decay)
            for variable, average in self._pairs:
                average.set_data(average + (variable.astype(average.dtype) - average) * share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the variables hold their averages."""
        # A variable that is narrower than its average needs a copy. All others trade places.
        narrow = [(x, average, x.value()) for x, average in self._pairs if x.dtype != average.dtype]
        alike = [(x, average) for x, average in self._pairs if x.dtype == average.dtype]
        for variable, average in alike:
            variable.swap(average)
        try:
            for variable, average, _ in narrow:
                variable.set_data(average.asnumpy())
            yield
        finally:
            for variable, average in alike:
                variable.swap(average)
            for variable, _, value in narrow:
                variable.set_data(value)


def _copy_of(variable: Parameter) -> Parameter:
    values = variable.peek().astype(widened(variable.dtype), copy=False)
    average = Parameter(Tensor.wrap(values), variable.name, requires_grad=False)
    average.storage()  # the one copy
    return average
