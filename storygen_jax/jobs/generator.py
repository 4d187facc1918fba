"""Builds the training job of a model that generates text: its data, initial parameters and stages."""

import dataclasses
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from storygen_jax.common_types import Params
from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.config.schema import Settings
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.data.graph import SAMPLE_TRIPLES, read_graph
from storygen_jax.data.prepare import DataFiles, prepare_dataset
from storygen_jax.data.ragged import Examples
from storygen_jax.data.skeletons import read_compressions
from storygen_jax.data.vectors import read_vectors
from storygen_jax.errors import StorygenError
from storygen_jax.jobs.compatibility import check_parent, find_reusable_stages, pin_resumed_revision
from storygen_jax.jobs.job import Job, TrainingResources
from storygen_jax.jobs.selection import add_win_rate_selection
from storygen_jax.layers.adapters import init_lora_params
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.recipes.registry import get_recipe_spec, make_roles
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import SHARED, Role, init_role_params
from storygen_jax.runs.run import Run, RunMetadata
from storygen_jax.runtime.backend import get_activation_dtype
from storygen_jax.runtime.sharding import make_mesh
from storygen_jax.storage import compute_sha256
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary


def build_generator_job(
    run_directory: Path, settings: Settings, files: DataFiles, dtype: DTypeLike, resources: TrainingResources
) -> Job:
    """Builds the job for any recipe that generates text.

    Args:
        run_directory: Where the run is written.
        settings: The run's settings. A pretrained or parent model replaces the network's sizes.
        files: The story files.
        dtype: Precision of the matrix products.
        resources: Other models and files to read.
    """
    recipe = get_recipe_spec(settings)
    assert recipe.make_stages is not None
    settings, parent, base = _open_source_models(pin_resumed_revision(settings, run_directory), resources)
    parent_codec = parent.codec if parent else base.make_codec(settings) if base else None
    dataset = prepare_dataset(files, settings.task, settings.data, parent_codec)
    report = list(dataset.report)
    codec = dataset.codec
    if settings.data.graph != "none":
        codec = _add_graph(codec, parent, resources, files.encoding, report)
    compressions = None
    if recipe.uses_compressions:
        compressions = _read_optional_compressions(codec, resources, files.encoding, report)
    metadata = RunMetadata(
        hash=dataset.hash,
        split=dataset.split,
        training_stories=len(next(iter(dataset.train.values()))),
        fine_tuned_from=parent.metadata.hash if parent else None,
        graph=compute_sha256(codec.graph, repr) if settings.data.graph != "none" else None,
        compressions=_hash_examples(compressions) if compressions else None,
        base=parent.metadata.base if parent else base.identity if base and base.model.adapter_rank else None,
    )
    run = Run(run_directory, settings, codec, metadata)
    fingerprints = dataset.fingerprints
    if parent:
        fingerprints = fingerprints.merge(StoryFingerprints.read_file(parent.path))

    roles = make_roles(settings, codec, dtype)
    stages = recipe.make_stages(
        StageInputs(settings, roles, codec, dataset.train, dataset.validation, compressions)
    )
    variables = _init_variables(run, roles, parent, base, dtype)
    if resources.word_vectors:
        report.append(_set_word_vectors(variables.params, Path(resources.word_vectors), run, files.encoding))
    if resources.reuse_from:
        source_run = Run.open(resolve_model_directory(resources.reuse_from))
        reused_stages = find_reusable_stages(source_run, run, stages)
        if source_run.metadata.fine_tuned_from:
            fingerprints = fingerprints.merge(StoryFingerprints.read_file(source_run.path))
        source_params = source_run.load_params()
        variables = variables.update_params({name: source_params[name] for name in reused_stages})
        metadata = dataclasses.replace(metadata, reused=reused_stages)
        report.append(f"reused from {source_run.path.name}: {', '.join(reused_stages)}")
    if resources.judge:
        stages[-1], selection_hash = add_win_rate_selection(
            stages[-1], run, files, resources.judge, resources.baseline
        )
        metadata = dataclasses.replace(metadata, judged_against=selection_hash)
    return Job(dataclasses.replace(run, metadata=metadata), stages, variables, report, fingerprints)


def _open_source_models(
    settings: Settings, resources: TrainingResources
) -> tuple[Settings, Run | None, BaseModel | None]:
    """Returns `settings` with the sizes of the models that the run starts from, the parent, and the base."""
    if resources.init_from:
        parent = Run.open(resolve_model_directory(resources.init_from, settings.task))
        settings = _copy_pretrained_sizes(parent, settings)
        check_parent(parent, settings, str(resources.init_from))
        return settings, parent, BaseModel.from_run(parent, resources.base)
    base = BaseModel.from_settings(settings, resources.base)
    return dataclasses.replace(settings, model=base.model) if base else settings, None, base


def _copy_pretrained_sizes(parent: Run, settings: Settings) -> Settings:
    """A config that names a pretrained model leaves the network's sizes and the tokenization to `parent`."""
    model = settings.model
    parent_model = parent.settings.model
    if not (
        isinstance(model, CausalSettings) and isinstance(parent_model, CausalSettings) and model.pretrained
    ):
        return settings
    overrides = {name: getattr(model, name) for name in ("adapter_rank", "dropout", "keyphrases")}
    if Path(model.pretrained.partition("@")[0]).name != Path(parent_model.pretrained.partition("@")[0]).name:
        overrides["pretrained"] = model.pretrained
    parent_data = parent.settings.data
    data = dataclasses.replace(
        settings.data,
        vocabulary_size=parent_data.vocabulary_size,
        cased=parent_data.cased or get_recipe_spec(settings).needs_cased_text,
    )
    return dataclasses.replace(settings, data=data, model=dataclasses.replace(parent_model, **overrides))


def _add_graph(
    codec: Codec, parent: Run | None, resources: TrainingResources, encoding: str | None, report: list[str]
) -> Codec:
    """Returns `codec` with IE+GA's knowledge graph, and appends a line to `report`."""
    path = Path(resources.triples or SAMPLE_TRIPLES)
    graph = codec.graph if parent else read_graph(path, codec.vocabulary, codec.counts_V, encoding)
    source_name = "its model" if parent else path.name if resources.triples else "the sample triples"
    report.append(f"graph: {len(graph):,} triples, from {source_name}")
    return dataclasses.replace(codec, graph=graph)


def _read_optional_compressions(
    codec: Codec, resources: TrainingResources, encoding: str | None, report: list[str]
) -> Examples | None:
    """Returns the examples of `--compressions`, if it is given, and appends a line to `report`."""
    compressions = None
    description = "content words (no --compressions)"
    if resources.compressions:
        compressions = read_compressions(Path(resources.compressions), codec, encoding)
        description = f"{len(compressions['tags']):,} compressions"
    report.append(f"skeletons: the extractor learns from {description}")
    return compressions


def _hash_examples(examples: Examples) -> str:
    return compute_sha256([column.values.tolist() for column in examples.values()], repr)


def _init_variables(
    run: Run, roles: dict[str, Role], parent: Run | None, base: BaseModel | None, dtype: DTypeLike
) -> ModelVariables:
    """Returns random, pretrained or LoRA parameters, replaced by those of `parent` where it has them."""
    seed = run.settings.seed
    if base is None:
        variables = ModelVariables(init_role_params(roles, seed))
    elif base.model.adapter_rank:
        mesh = make_mesh(run.settings.mesh)
        base_params = base.load_params(run.codec, mesh=mesh, kernel_dtype=get_activation_dtype(dtype))
        adapters = init_lora_params(base_params, base.model.adapter_rank, np.random.default_rng(seed))
        variables = ModelVariables({SHARED: adapters}, base_params)
    else:
        variables = ModelVariables({SHARED: base.load_params(run.codec)})
    parent_params = parent.load_params() if parent else {}
    return variables.update_params(
        {name: tree for name, tree in parent_params.items() if name in variables.params}
    )


def _set_word_vectors(params: Params, path: Path, run: Run, encoding: str | None) -> str:
    """Copies the vectors in `path` into the generator's embeddings, and returns a line for the report."""
    vocabulary = run.codec.vocabulary
    if run.settings.model.kind not in ("recurrent", "incremental") or not isinstance(
        vocabulary, WordVocabulary
    ):
        raise StorygenError("word vectors need model.kind recurrent or incremental, and data.vocabulary word")
    embedding = params["generator"]["embedding"]
    width = embedding["table"].shape[1]
    vectors = read_vectors(path, vocabulary, width, encoding)
    # The network multiplies its table by the square root of the width.
    rows = np.stack(list(vectors.values())) / width**0.5
    embedding["table"] = embedding["table"].at[np.array(list(vectors))].set(rows)
    return f"word vectors: {len(vectors):,} of {len(vocabulary.words):,} words found in {path.name}"
