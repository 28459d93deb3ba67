"""What both sides of gpu.py time. Language models have their published sizes and random weights."""

import os
from typing import NamedTuple

import numpy as np
import workloads

IS_REHEARSAL = bool(os.environ.get("MSTRAIN_EMULATE_GPU"))
"""mstrain then runs on the tests' emulation and PyTorch on the CPU, at sizes that mean nothing."""
RANK = 8


class LanguageModel(NamedTuple):
    config: dict
    batch: int
    length: int
    has_lora: bool

    def batches(self):
        random, shape = np.random.default_rng(0), (2, 2, self.batch, self.length)
        return random.integers(self.config["vocab_size"], size=shape, dtype=np.int32)


class Network(NamedTuple):
    workload: workloads.Workload
    in_bfloat16: bool = False

    @property
    def batch(self):
        return self.workload.shape[0]

    def batches(self):
        return workloads.batches(self.workload, 2)


def network(name, batch, in_bfloat16=False):
    return Network(workloads.HEADLINE[name].with_batch(2 if IS_REHEARSAL else batch), in_bfloat16)


SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
SMOLLM2 |= {"rope_theta": 100_000.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

WORKLOADS = {
    "tiny": network("tiny", 256),
    "mlp": network("mlp", 512),
    "lenet": network("lenet", 256),
    "pinn": network("pinn", 8192),
    "gpt": network("gpt", 128),
    "lora": LanguageModel(SMOLLM2, 4, 128, has_lora=True),
    "resnet50": network("resnet50", 256, in_bfloat16=True),
    "gpt2": LanguageModel(GPT2, 16, 1024, has_lora=False),
    "resnet20": network("resnet20", 256),
    "resnet18": network("resnet18", 256),
}
if IS_REHEARSAL:
    SMOLLM2 |= {"vocab_size": 256, "hidden_size": 72, "num_hidden_layers": 1}
    SMOLLM2 |= {"intermediate_size": 64}
    GPT2 |= {"vocab_size": 257, "n_embd": 96, "n_layer": 1}
    for name in "lora", "gpt2":
        WORKLOADS[name] = WORKLOADS[name]._replace(batch=2, length=32)
    WORKLOADS["resnet50"] = Network(workloads.resnet((2, 3, 8, 8), 10, (8,), (1,)), True)
    del WORKLOADS["resnet20"], WORKLOADS["resnet18"]


def is_float32(workload):
    return isinstance(workload, Network) and not workload.in_bfloat16
