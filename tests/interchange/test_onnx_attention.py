"""Attention is exported as its decomposition."""

from mstrain import ops
from tests.interchange.test_onnx import assert_agrees, rows


def test_long_attention_with_grouped_keys_and_padding():
    def attend(x):
        return ops.attention(x, x[:, :, :2], x[:, :, 2:], causal=True, key_mask=x[:, :, 0, 0] > -1)

    model = assert_agrees(attend, *rows(40, 4, 3))
    assert "Einsum" not in {node.op_type for node in model.graph.node}
