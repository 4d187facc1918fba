"""Starts, resumes or fine-tunes a training run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from storygen_jax.api.inputs import resolve_data_files, resolve_settings
from storygen_jax.api.model_card import build_training_command
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.errors import require
from storygen_jax.jobs.compatibility import check_resume
from storygen_jax.jobs.decoded_validation import add_decoded_validation
from storygen_jax.jobs.generator import build_generator_job
from storygen_jax.jobs.job import TrainingResources
from storygen_jax.jobs.judge import build_judge_job
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.archive import archive_previous_logs
from storygen_jax.runs.checkpoints import list_committed_steps, validate_checkpoint_path
from storygen_jax.runs.locking import lock_run_directory
from storygen_jax.runs.run import Run
from storygen_jax.runtime.backend import (
    enable_compilation_cache,
    resolve_compute_dtype,
    set_matmul_precision,
    translate_out_of_memory_error,
)
from storygen_jax.runtime.distributed import is_primary_process, shard_tree, sync_processes
from storygen_jax.runtime.logging import log_info
from storygen_jax.runtime.sharding import make_mesh, make_state_shardings
from storygen_jax.storage import parse_path
from storygen_jax.training.loop import Trainer


def train(
    config: PathLike | ConfigDict,
    workdir: PathLike,
    data: Paths = (),
    *,
    validation: Paths = (),
    test: Paths = (),
    overrides: Mapping[str, Any] | None = None,
    init_from: PathLike | None = None,
    base: PathLike | None = None,
    reuse_from: PathLike | None = None,
    word_vectors: PathLike | None = None,
    triples: PathLike | None = None,
    compressions: PathLike | None = None,
    judge: PathLike | None = None,
    baseline: PathLike | None = None,
    dry_run: bool = False,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Path:
    """Trains a model in `workdir`, or resumes the run that it contains.

    Args:
        config: Packaged config name, config file or `ConfigDict`.
        workdir: Run directory: new, empty, or an existing run.
        data: Story files. Defaults to the sample stories.
        validation: Files of an explicit validation split.
        test: Files of an explicit test split.
        overrides: Setting values by dotted key.
        init_from: Model to fine-tune.
        base: Directory of the pretrained base model, for LoRA runs.
        reuse_from: Run whose completed pre-training stages are reused.
        word_vectors: GloVe-format file that initializes the embeddings.
        triples: Knowledge graph file, for IE+GA.
        compressions: Sentence compression file, for SKELETON.
        judge: Judge model. If set, the best checkpoint is selected by validation win rate.
        baseline: File of validation endings for the win rate. Defaults to the references.
        dry_run: Only validate the config and the combination of options, without accessing data or `workdir`.
        encoding: Text encoding of the input files.
        columns: Column name by field, for columns that do not have a common name.

    Returns:
        The run directory.
    """
    settings = resolve_settings(config, overrides)
    run_directory = parse_path(workdir)
    validate_checkpoint_path(run_directory)
    resources = TrainingResources(
        init_from, base, reuse_from, word_vectors, triples, compressions, judge, baseline
    )
    resources.validate_against(settings)
    if dry_run:
        return run_directory
    if run_directory.exists() and not Run.exists_at(run_directory):
        is_in_use = not run_directory.is_dir() or any(
            not path.name.startswith(".") for path in run_directory.iterdir()
        )
        require(
            not is_in_use,
            f"workdir {run_directory} is in use and is not a run directory; use a new or empty directory",
        )
    enable_compilation_cache()
    mesh = make_mesh(settings.mesh)
    files = resolve_data_files(data, validation, test, encoding, columns)
    dtype = resolve_compute_dtype(settings.train.precision, mesh.devices.flat[0])
    if get_recipe_spec(settings).make_stages is None:
        job = build_judge_job(run_directory, settings, files, dtype)
    else:
        job = build_generator_job(run_directory, settings, files, dtype, resources)
    job = add_decoded_validation(job, files)
    command = build_training_command(config, overrides or {}, files, resources)

    device_counts = Counter(device.device_kind for device in mesh.devices.flat)
    devices = ", ".join(f"{count} x {kind}" for kind, count in device_counts.items())
    log_info(
        f"devices: {devices}; weights in {settings.mesh.shards} shard(s); {jnp.dtype(dtype).name} matmuls"
    )
    log_info("\n".join(job.report))
    param_counts = {
        name: sum(leaf.size for leaf in jax.tree.leaves(tree)) for name, tree in job.variables.params.items()
    }
    log_info("parameters: " + ", ".join(f"{name} {count:,}" for name, count in param_counts.items()))

    with lock_run_directory(run_directory) as verify_lock, set_matmul_precision(dtype):
        if list_committed_steps(run_directory):
            check_resume(Run.open(run_directory), job.run)
        elif is_primary_process():
            archive_previous_logs(run_directory)
        sync_processes()
        if is_primary_process():
            replace(job.run, command=command).write_manifest()
            job.fingerprints.write_file(run_directory)
        base_params = shard_tree(job.variables.base, make_state_shardings(mesh, job.variables.base))
        trainer = Trainer(
            run_directory, settings.train, settings.seed, mesh, bool(init_from), base_params, verify_lock
        )
        with translate_out_of_memory_error(
            "raise train.accumulation or mesh.shards, or start a new run with a lower train.batch_size"
        ):
            trainer.run_stages(job.stages, job.variables.params, len(job.run.metadata.reused or ()))
    return run_directory
