"""Building a config's cells, each with the sizes that follow from what comes before it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from mstrain import nn
from mstrain.compiler.sharding.strategy import as_strategy
from mstrain.config import network
from mstrain.config.network import INPUT, CellSpec, LossSpec, Reference
from mstrain.core.shapes import Spec
from mstrain.errors import ShapeError, UsageError
from mstrain.nn.weight_budget import COPIES, only_measured, within_memory
from mstrain.runs.data_info import DataInfo
from mstrain.system.resources import usable_memory
from mstrain.train.build.sequential import References, Sequential, select
from mstrain.train.build.shape_inference import probe, shapes_in_words


class Built(NamedTuple):
    cell: nn.Cell
    outputs: tuple[Spec, ...]
    spec: CellSpec
    """The cell's spec, which now knows the arguments that were inferred."""


def build_network(spec: CellSpec, inputs: tuple[Spec, ...], data: DataInfo) -> Built:
    """The network for these inputs, with `to_float` applied and parameters named by path."""
    if spec.inputs is not None:
        raise spec.entry.location_of("inputs").error("only a cell in a list takes `inputs`")
    return within_memory(lambda: _build_marked(spec, inputs, data))


def _build_marked(spec: CellSpec, inputs: tuple[Spec, ...], data: DataInfo) -> Built:
    builder = _Builder(data, inputs[0], head=head_of(spec))
    built = builder.build(spec, inputs, path="")
    # A mark overwrites those of all descendants, so parents go first.
    for cell, dtype in reversed(builder.marks):
        cell.to_float(dtype)
    for path, parameter in built.cell.parameters_and_names():
        parameter.name = path
    return built


def head_of(spec: CellSpec) -> CellSpec | None:
    """The last Dense, whose size may follow from the labels."""
    return next((cell for cell in reversed([*spec.walk()]) if cell.factory is nn.Dense), None)


def apply_strategy(cell: nn.Cell, spec: CellSpec | LossSpec, subject: str) -> None:
    """A plugin's cell keeps the strategy that it gave itself, unless the config has one."""
    if spec.shard is not None:
        try:
            cell.shard(as_strategy(spec.shard, subject))
        except UsageError as error:
            raise spec.entry.location_of("shard").error(str(error)) from None


class _Builder:
    def __init__(self, data: DataInfo, first_input: Spec, head: CellSpec | None) -> None:
        self._head = head
        self._characters = first_input if "vocabulary" in data.fitted else None
        self._label_width = data.classes
        if data.classes is None and len(data.sample) > 1:
            self._label_width = (1, *data.sample[1].shape)[-1]
        self.marks: list[tuple[nn.Cell, str]] = []
        """Each cell that has `to_float`, after its descendants."""

    def build(self, spec: CellSpec, inputs: tuple[Spec, ...], path: str) -> Built:
        if spec.factory is not network.Sequential:
            built = self._single(spec, inputs, path)
        elif (layout := network.Sequential(**spec.arguments)).repeat is None:
            built = self._list(spec, layout, inputs, path)
        else:
            built = self._repeats(spec, layout, inputs, path)
        built.cell.source = str(spec.entry.location)
        apply_strategy(built.cell, spec, _subject(spec, path))
        if spec.to_float is not None:
            self.marks.append((built.cell, spec.to_float))
        return built

    def _single(self, spec: CellSpec, inputs: tuple[Spec, ...], path: str) -> Built:
        nested = {
            key: self.build(value, inputs, _joined(path, key))
            for key, value in spec.arguments.items()
            if isinstance(value, CellSpec)
        }
        unfit = f"{_subject(spec, path)} cannot take {shapes_in_words(inputs)}"
        with spec.blamed(unfit):
            inferred = self._inferred(spec, inputs)
        if spec.factory is nn.Embedding and inputs[0] is self._characters:
            inferred = inferred | {"vocab_size": self._vocabulary_size(spec)}
        cell = spec.with_defaults(**inferred).build(**{k: v.cell for k, v in nested.items()})
        arguments = {**spec.arguments, **{key: each.spec for key, each in nested.items()}}
        resolved = replace(spec, arguments=arguments, inferred=frozenset(inferred))
        with spec.blamed(unfit):
            try:
                return Built(cell, probe(cell, inputs).outputs, resolved)
            except ShapeError as error:
                raise _with_fix(error, spec, inferred) from None

    def _inferred(self, spec: CellSpec, inputs: tuple[Spec, ...]) -> dict[str, Any]:
        assert isinstance(spec.factory, type)
        assert issubclass(spec.factory, nn.Cell)
        inferred = spec.factory.infer_arguments(*inputs)
        if self._label_width is not None:
            sizes = ["num_classes", "out_channels"] if spec is self._head else ["num_classes"]
            inferred = dict.fromkeys(sizes, self._label_width) | inferred
        return inferred

    def _vocabulary_size(self, embedding: CellSpec) -> int:
        size = self._label_width
        assert size is not None
        if embedding.arguments.get("vocab_size", size) < size:
            raise embedding.entry.location_of("vocab_size").error(
                f"the text has {size} different characters; set `vocab_size` to {size},"
                " or leave it out"
            )
        return size

    def _list(
        self, spec: CellSpec, layout: network.Sequential, inputs: tuple[Spec, ...], path: str
    ) -> Built:
        names = layout.names()
        wiring: dict[str, References] = {
            name: layer.inputs or (Reference(previous),)
            for name, layer, previous in zip(names, layout.layers, [INPUT, *names], strict=False)
        }
        outputs = layout.outputs or (Reference(names[-1]),)
        sequential = Sequential(wiring, outputs)
        values, layers = {INPUT: inputs}, []
        for name, layer in zip(names, layout.layers, strict=True):
            with layer.blamed(key="inputs"):
                taken = select(values, wiring[name])
            cell, values[name], resolved = self.build(layer, taken, _joined(path, name))
            layers.append(resolved)
            with layer.blamed(key="name"):
                sequential.insert_child_to_cell(name, cell)
        resolved = replace(spec, arguments={**spec.arguments, "layers": tuple(layers)})
        with spec.blamed(key="outputs"):
            return Built(sequential, select(values, outputs), resolved)

    def _repeats(
        self, spec: CellSpec, layout: network.Sequential, inputs: tuple[Spec, ...], path: str
    ) -> Built:
        names = [str(index) for index in range(layout.repeat or 0)]
        chain = [(Reference(name),) for name in [INPUT, *names]]
        sequential = Sequential(dict(zip(names, chain, strict=False)), chain[-1])
        was_alike = False
        for done, name in enumerate(names, 1):
            cell, outputs, resolved = self._list(spec, layout, inputs, _joined(path, name))
            sequential.insert_child_to_cell(name, cell)
            if outputs == inputs and not was_alike:  # and so will all the later ones be
                was_alike = True
                with spec.blamed(key="repeat"):
                    _refuse_early(weight_bytes(cell) * (len(names) - done))
            inputs = outputs
        return Built(sequential, inputs, resolved)


def weight_bytes(cell: nn.Cell) -> int:
    return sum(each.size * each.dtype.itemsize for each in cell.get_parameters())


def _refuse_early(coming_bytes: int) -> None:
    """Building thousands of repeats, only to find that they do not fit, would take seconds."""
    if coming_bytes * COPIES > usable_memory():
        only_measured(coming_bytes)


def _with_fix(error: ShapeError, spec: CellSpec, inferred: dict[str, Any]) -> UsageError:
    """If a size that could have been inferred was given otherwise, that is the mistake."""
    for key, size in inferred.items():
        given = spec.arguments.get(key, size)
        if given != size and key not in ("num_classes", "out_channels"):
            return UsageError(f"`{key}` is {given}; set it to {size}, or leave it out")
    return error


def _subject(spec: CellSpec, path: str) -> str:
    return f"cell `{path}` ({spec.type})" if path else spec.type


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
