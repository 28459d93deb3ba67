"""mstrain's side of large.py."""

from large_workloads import CLASSES, time_steps

import mstrain as ms
from mstrain import amp, nn, ops


class Block(nn.Cell):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.norm = nn.LayerNorm((width,))
        self.attention = nn.MultiheadAttention(width, heads, causal=causal, batch_first=True)
        self.mlp = nn.SequentialCell(
            nn.LayerNorm((width,)),
            nn.Dense(width, 4 * width),
            nn.GELU(),
            nn.Dense(4 * width, width),
        )

    def construct(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Transformer(nn.Cell):
    def __init__(self, workload):
        super().__init__()
        kind, layers, width, heads, vocabulary, *_ = workload
        self.embed = (nn.Dense if kind == "patches" else nn.Embedding)(vocabulary, width)
        blocks = [Block(width, heads, kind == "decoder") for _ in range(layers)]
        self.body = nn.SequentialCell(*blocks, nn.LayerNorm((width,)))
        self.head = None if kind == "decoder" else nn.Dense(width, CLASSES)

    def construct(self, x):
        x = self.body(self.embed(x))
        if self.head is None:
            return ops.dense(x.reshape(-1, x.shape[-1]), self.embed.embedding_table)
        return self.head(x[:, 0])


def training_cell(workload, dtype):
    ms.context.set_context(mode=ms.context.GRAPH_MODE)
    network = Transformer(workload)
    half = {"level": "O2", "dtype": ms.bfloat16, "loss_scale_manager": None}
    optimizer = nn.AdamW(network.trainable_params(), 1e-4)
    precision = half if dtype == "bfloat16" else {"level": "O0"}
    return amp.build_train_network(network, optimizer, nn.CrossEntropyLoss(), **precision)


def build(workload, dtype, _):
    train, batch = training_cell(workload, dtype), list(map(ms.Tensor, workload.data()))
    return lambda: float(train(*batch))


if __name__ == "__main__":
    time_steps(build)
