"""A mistake in a layer's arguments or input names what was found."""

import pytest

from mstrain import int32, nn, ops
from mstrain.errors import ShapeError, UsageError

ROWS, SEQUENCE, IMAGE = ops.ones((2, 4)), ops.ones((2, 3, 4)), ops.ones((2, 3, 4, 4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Dense(0, 2), "in_channels must be a whole number from 1 up, not 0"),
        (lambda: nn.Dense(2, 2.5), "out_channels must be a whole number"),
        (lambda: nn.Dense(2, 2, activation="swishy"), "activation must be one of relu"),
        (lambda: nn.Dense(2, 2, weight_init="glorot"), "must be one of zeros"),
        (lambda: nn.Dense(2, 3, weight_init=ops.ones((2, 3))), r"do not fit shape \(3, 2\)"),
        (lambda: nn.Dense(2, 2, False), "False is not an initializer"),
        (lambda: nn.Dense(2, 2, has_bias="no"), "has_bias must be True or False"),
        (lambda: nn.Dense(2, 2, activation=nn.ReLU), r"not its class: ReLU\(\)"),
        (lambda: nn.GELU("none"), "approximate must be True or False"),
        (lambda: nn.SoftmaxCrossEntropyWithLogits("mean"), "sparse must be True or False"),
        (lambda: nn.ReLU().set_train("eval"), "mode must be True or False"),
        (lambda: nn.Dropout(0.3), "with the share to drop"),
        (lambda: nn.Dropout(keep_prob=0.7), "1 - keep_prob"),
        (lambda: nn.Conv2d(3, 4, 3, padding=1), "set pad_mode to 'pad'"),
        (lambda: nn.Conv2d(3, 4, 3, pad_mode="full"), "one of same, valid, pad, not 'full'"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size must be one number or a list of 2"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride must be a whole number from 1"),
        (lambda: nn.Conv2d(3, 4, 3, group=2), r"group \(2\) must divide in_channels \(3\)"),
        (lambda: nn.GroupNorm(3, 4), r"num_groups \(3\) must divide num_channels \(4\)"),
        (lambda: nn.BatchNorm2d(3, momentum=9), "momentum must lie between 0 and 1"),
        (lambda: nn.LayerNorm(3, epsilon=0), "epsilon must be above 0"),
        (lambda: nn.Dropout(p=30), "p must lie between 0 and 1"),
        (lambda: nn.MultiheadAttention(6, 4), r"num_heads \(4\) must divide embed_dim"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "not below vocab_size 3"),
        (lambda: nn.MaxPool2d(2, 2, "pad", 2)(IMAGE), "smaller than the pool's kernel_size"),
        (lambda: nn.Conv2dTranspose(3, 1, 3, output_padding=1)(IMAGE), "needs pad_mode 'pad'"),
        (lambda: nn.Add()(ROWS), "name them under `inputs`"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize(
    ("cell", "x", "message"),
    [
        (nn.Dense(5, 2), IMAGE, r"takes 5 features.*\(2, 3, 4, 4\).*flatten"),
        (nn.Conv2d(3, 2, 3), ROWS, r"\(batch, channels, height, width\).*\(2, 4\)"),
        (nn.Conv2d(1, 2, 3), IMAGE, "has 3 channels but the weight takes 1"),
        (nn.Conv2d(3, 2, 5, pad_mode="valid"), IMAGE, "spans 5 elements does not fit in 4"),
        (nn.Conv1d(3, 2, 3), IMAGE, r"\(batch, channels, length\)"),
        (nn.Conv2dTranspose(2, 2, 3), IMAGE, "has 3 channels but the weight takes 2"),
        (nn.MaxPool2d(2), SEQUENCE, r"\(batch, channels, height, width\)"),
        (nn.BatchNorm2d(4), ROWS, r"BatchNorm2d takes \(batch, channels, height, width\)"),
        (nn.BatchNorm2d(1), IMAGE, "set up for 1 channels.*has 3"),
        (nn.GroupNorm(1, 4), IMAGE, "set up for 4 channels.*has 3"),
        (nn.LayerNorm(1), ROWS, r"normalized_shape is \(1,\).*ends in \(4,\)"),
        (nn.Embedding(3, 2), ROWS, "must be integers, not float32"),
        (nn.PositionEmbedding(2, 4), SEQUENCE, "up to 2 steps"),
        (nn.MultiheadAttention(4, 2), ROWS, r"\(time, batch, features\)"),
        (nn.MultiheadAttention(6, 2), SEQUENCE, "embed_dim is 6"),
        (nn.InputGradient(nn.Identity()), ROWS.astype(int32), "int32 has no gradient"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Cell) else "",
)
def test_inputs_that_do_not_fit(cell, x, message, mode):
    with pytest.raises(ShapeError, match=message):
        cell(x)


def test_a_batch_of_scalars_has_no_size_to_infer():
    with pytest.raises(ShapeError, match="at least one axis"):
        nn.Dense.infer_arguments(ops.ones((2,)).spec)
