"""Fitting a config's published model to its data and its task."""

from __future__ import annotations

from dataclasses import replace

from mstrain.config import Config
from mstrain.config.network import CellSpec
from mstrain.data import Dataset
from mstrain.data.dataset import Fitted
from mstrain.data.language.sources import Records, TokenText
from mstrain.data.language.texts import IDS
from mstrain.data.source import IN_MEMORY, FileSource, Source
from mstrain.data.sources.text import Text
from mstrain.errors import UsageError
from mstrain.models.published.files import FITTED_KEY, Description, Repository
from mstrain.models.published.images import image_preparation
from mstrain.models.published.network import Job, Pretrained, describe, takes_text
from mstrain.tasks import Task
from mstrain.tasks.language_model import LanguageModel


def is_pretrained(network: CellSpec) -> bool:
    for inner in list(network.walk())[1:]:
        if inner.factory is Pretrained:
            raise inner.entry.location.error(
                "`pretrained` gets its own head, and must be the whole network; to build on it,"
                " call `mstrain.models.pretrained` in a plugin's cell"
            )
    return network.factory is Pretrained


def description(config: Config, stored: Fitted | None) -> Description | None:
    """A run that has begun keeps the model that it began with, whatever was published since."""
    spec = config.network
    if not is_pretrained(spec):
        return None
    if stored is not None and FITTED_KEY in stored:
        return Description.of(stored)
    with spec.blamed(key="name"):
        if "name" not in spec.arguments:
            raise UsageError("it needs a `name`: a folder or a Hugging Face name")
        model = describe(**spec.arguments)
        return replace(model, checksum=model.repository.checksum())


def adapted(source: Source, config: Config) -> Source:
    """A published language model reads its texts in its own tokens."""
    if not is_pretrained(config.network) or not isinstance(source, FileSource):
        return source
    if isinstance(source, Text):
        return TokenText(source)
    if config.task is None or not issubclass(config.task.task_class, LanguageModel):
        return source
    if config.data.type != "jsonl" and source.path != IN_MEMORY:
        raise config.data.entry.location_of("type").error(
            "a pretrained language model learns from `text` or `jsonl`; use one of those"
        )
    for key in "label", "features", "text":
        if config.data.arguments.get(key) not in (None, "text", ["text"]):
            raise config.data.entry.location_of(key).error(
                "a language model reads `text`, or `prompt` and `completion`, or `messages`; give"
                f" the data those names, and leave out the key `{key}`"
            )
    return Records(source, getattr(source, "encoding", "utf-8"))


def with_model(dataset: Dataset, model: Description) -> Dataset:
    """Keep the model's way of preparing inputs with what the source fitted."""
    fitted = dataset.fitted | {FITTED_KEY: model.written()}
    if takes_text(model):
        if IDS not in dataset.train.fields:
            raise UsageError(f"{model.name} takes texts; use a table with `text`, or `jsonl`")
    elif dataset.train.inputs.ndim != 4:
        raise UsageError(f"{model.name} takes images; use `image_folder`")
    elif dataset.full_scale:
        wanted = image_preparation(model)
        fitted["normalize"] = {"mean": wanted.mean, "std": wanted.std}
    return replace(dataset, fitted=fitted)


def build_pretrained(spec: CellSpec, task: Task) -> tuple[Pretrained, CellSpec]:
    """Return the network without its weights, and the spec with the revision pinned."""
    model = Description.of(task.data.fitted)
    if isinstance(task, LanguageModel):
        job = Job(model, "next")
    elif (outputs := task.head_width(per_pixel=False)) is None:
        raise spec.entry.location.error("a pretrained model needs labels; set the data's `label`")
    else:
        job = Job(model, "sample", outputs, task.data.class_names)
    with spec.blamed(key="name"):
        network = Pretrained.for_job(job)
    if model.revision is None or spec.arguments.get("name") != model.name:
        return network, spec
    return network, replace(spec, arguments={**spec.arguments, "revision": model.revision})


def load_base(network: Pretrained, spec: CellSpec) -> None:
    """The config says where the weights are now, and the run's checksum which they must be."""
    model, name = network.model, spec.arguments["name"]
    with spec.blamed(key="name"):
        base = model.repository if name == model.name and model.revision else Repository.find(name)
        if base.checksum() != model.checksum:
            raise UsageError(
                f"the weights of {name} are not those that the run began with, whose SHA-256 is"
                f" {model.checksum}; name a copy of those with network.name=FOLDER"
            )
        network.load(base)
