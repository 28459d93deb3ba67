"""A run of a published model as a folder that `transformers` or PEFT opens."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import nn
from mstrain.core.dtypes import Array, float32
from mstrain.errors import UsageError
from mstrain.inference.load import Opening, OpenRun, opened
from mstrain.models.published import files
from mstrain.models.published.heads import Classifier
from mstrain.models.published.network import Pretrained
from mstrain.models.published.weights import Weight
from mstrain.nn.lora import LowRank, merged_weight
from mstrain.runs.array_file import open_arrays, write_arrays
from mstrain.runs.output_guard import check_output
from mstrain.system.files import replacing
from mstrain.system.hub import WEIGHTS_FILE

ADAPTERS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
METADATA = {"format": "pt", "producer": "mstrain"}
_TEXT_FILES = files.CONFIG, ADAPTER_CONFIG, files.WORD_PIECES, *files.FOR_TEXT, *files.FOR_IMAGES
_PROBLEMS = {
    "classes": "single_label_classification",
    "flags": "multi_label_classification",
    "values": "regression",
}


def publish(opening: Opening, out: Path, adapters_only: bool) -> list[str]:
    """Write the folder, and return notes for the user."""
    with opened(opening) as run:
        run.check_single("this format")
        network = run.model.objective.predictor.network
        if not isinstance(network, Pretrained):
            raise UsageError("only a `pretrained` network has such a form; use --format onnx")
        if adapters_only and run.config.train.lora is None:
            raise UsageError("the run has no `train.lora`, and so no adapters; use --format hf")
        weights_file = ADAPTERS if adapters_only else WEIGHTS_FILE
        check_output(out, [opening.path])
        _check_replaceable(out, weights_file, Path(run.config.network.arguments["name"]))
        texts = dict(network.model.files) | {files.CONFIG: _json(_config(run, network))}
        if adapters_only:
            arrays, settings = _adapters(run, network)
            texts[ADAPTER_CONFIG] = _json(settings)
        else:
            arrays = {each.name: _values(run, network, each) for each in network.weights()}
            norms = [x.removesuffix("running_var") for x in arrays if x.endswith("running_var")]
            arrays |= {f"{each}num_batches_tracked": np.zeros((), np.int64) for each in norms}
        with replacing(out / weights_file) as file:
            write_arrays(file, arrays, METADATA)
    for name in _TEXT_FILES:  # and never a name from the run, which may be anybody's
        if name in texts:
            with replacing(out / name) as file:
                file.write(texts[name].encode())
        else:
            (out / name).unlink(missing_ok=True)
    head, scale = network.head, run.data.label_scale
    if scale and isinstance(head, Classifier) and head.output.bias is None:
        return [f"This architecture's head has no bias: add {scale[0]:.9g} to its outputs"]
    return []


def _check_replaceable(out: Path, weights_file: str, base: Path) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if base.exists() and out.samefile(base):
        raise UsageError(f"--out would overwrite the run's base model {base}; choose another")
    with suppress(OSError, ValueError):
        if open_arrays(out / weights_file)[1] == METADATA:
            return
    raise UsageError(f"{out} exists, and is no earlier export in this format; choose a new folder")


def _values(run: OpenRun, network: Pretrained, weight: Weight) -> Array:
    """With the adapter merged in. A head gives values in the labels' own units."""
    if isinstance(weight.owner, nn.Dense) and weight.attribute == "weight":
        values = merged_weight(weight.owner)
    else:
        values = weight.parameter.peek().astype(float32, copy=False)
    is_output = isinstance(network.head, Classifier) and weight.owner is network.head.output
    if is_output and run.data.label_scale:
        mean, std = run.data.label_scale
        values = values * std + (mean if weight.attribute == "bias" else 0)
    return values.T if weight.is_transposed else values


def _config(run: OpenRun, network: Pretrained) -> dict[str, Any]:
    config, job = network.model.json(files.CONFIG), network.job
    for stale in "_name_or_path", "_num_labels", "num_labels", "torch_dtype":
        config.pop(stale, None)
    config |= {"architectures": [network.family.classes[job.purpose]], "dtype": "float32"}
    if config["model_type"] == "dinov2":
        config["use_mask_token"] = False  # only its first training used that weight
    if job.purpose != "sample":
        return config
    names = run.data.names_of_classes(job.outputs)
    return config | {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": _PROBLEMS.get(run.model.task.labels or ""),
    }


def _adapters(run: OpenRun, network: Pretrained) -> tuple[dict[str, Array], dict[str, Any]]:
    lora, arrays, targets, whole = run.config.train.lora, {}, [], set()
    assert lora is not None
    for weight in network.weights():
        layer, adapter = weight.name.rpartition(".")[0], getattr(weight.owner, "adapter", None)
        if isinstance(adapter, LowRank) and weight.attribute == "weight":
            for stored, loaded in network.family.module_renames.items():
                layer = layer.replace(stored, loaded)
            targets.append(layer)
            arrays[f"{layer}.lora_A.weight"] = adapter.down.weight.peek()
            arrays[f"{layer}.lora_B.weight"] = adapter.up.weight.peek()
        elif weight.parameter.requires_grad:
            # PEFT always saves all of a `classifier`, and fails if its parts are named too.
            whole.add("classifier" if layer.startswith("classifier.") else layer)
            arrays[weight.name] = _values(run, network, weight)
    is_text_classifier = network.family.takes_text and network.job.purpose == "sample"
    kind = "CAUSAL_LM" if network.job.purpose == "next" else "SEQ_CLS"
    settings = {
        "peft_type": "LORA",
        "task_type": kind if is_text_classifier or kind == "CAUSAL_LM" else None,
        "base_model_name_or_path": run.config.network.arguments["name"],
        "revision": network.model.revision,
        "r": lora.rank,
        "lora_alpha": lora.scaling_alpha,
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": network.family.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    return {f"base_model.model.{name}": each for name, each in arrays.items()}, settings


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"
