"""Retraining of a comparison's agents from scratch, so that confidence intervals include the variance of training."""

import dataclasses
from pathlib import Path

from hwctl.core.agent import Learner
from hwctl.core.errors import InputError
from hwctl.core.factory import create_agent_factories
from hwctl.core.support import codec, files
from hwctl.execution.runner import ProgressCallback
from hwctl.execution.sweep.cache_keys import (
    SUFFIX_SEPARATOR,
    build_cache_key,
    find_current_key,
    omit_fingerprinted_sources,
)
from hwctl.execution.sweep.trial import SweepEntry, TrialConfig
from hwctl.execution.trainer import train_agent

DEFAULT_TRAIN_STEPS = 1_000_000
_CHECKPOINT_FILE_SUFFIX = ".safetensors"


def check_retraining_arguments(entries: list[SweepEntry], train_seeds: int | None, train_steps: int | None) -> None:
    """Raise InputError if `train_seeds` or `train_steps` is invalid, or if no agent can be retrained."""
    if train_seeds is None:
        raise InputError("train_steps requires train_seeds")
    are_counts_valid = train_seeds >= 1 and (train_steps is None or train_steps >= 1)
    if not are_counts_valid or not any(_is_retrainable(entry.config) for entry in entries):
        raise InputError(
            "retraining requires train_seeds and train_steps of at least 1, and a learner specified without @FILE"
        )


def retrain_learners(
    entries: list[SweepEntry],
    train_seeds: int,
    train_steps: int | None,
    checkpoint_directory: Path,
    progress: ProgressCallback,
) -> list[SweepEntry]:
    """Train each `Learner` agent from scratch, once per training seed. Agents specified as `NAME@FILE` are skipped.

    Args:
        entries: The comparison's configurations, one for each agent and sweep point.
        train_seeds: The number of times to train each learner. The training seeds are 0 to `train_seeds - 1`.
        train_steps: The number of environment steps in each training, or None for `DEFAULT_TRAIN_STEPS`.
        checkpoint_directory: The directory in which the checkpoints are saved. A training is skipped if this directory
            has a checkpoint for the same configuration, input files, step count and seed.
        progress: A callback that receives the completed fraction of all trainings.

    Returns:
        `entries`, with each retrained entry replaced by one entry for each new checkpoint.
    """
    step_count = train_steps or DEFAULT_TRAIN_STEPS
    training_count = train_seeds * sum(_is_retrainable(entry.config) for entry in entries)
    completed_count = 0

    def report_progress(fraction: float) -> None:
        progress((completed_count + fraction) / training_count)

    new_entries = []
    for entry in entries:
        config = entry.config
        if not _is_retrainable(config):
            new_entries.append(entry)
            continue
        for training_seed in range(train_seeds):
            checkpoint_path = _ensure_checkpoint(
                config, step_count, training_seed, checkpoint_directory, report_progress
            )
            completed_count += 1
            retrained_config = dataclasses.replace(config, checkpoint=checkpoint_path.absolute())
            new_entries.append(entry._replace(config=retrained_config, training_seed=training_seed))
    return new_entries


def _ensure_checkpoint(
    config: TrialConfig, step_count: int, seed: int, checkpoint_directory: Path, progress: ProgressCallback
) -> Path:
    """Train the agent of `config` for `step_count` steps with `seed`, unless an up-to-date checkpoint exists.

    Returns:
        The path of the new or existing checkpoint in `checkpoint_directory`.
    """
    base_key = f"{config.fingerprint}-{step_count}-{seed}"
    # A checkpoint whose training read files has a JSON file with their versions.
    candidates = [
        (versions_path.stem, files.read_json(versions_path, dict[str, str]))
        for versions_path in checkpoint_directory.glob(f"{base_key}{SUFFIX_SEPARATOR}*.json")
    ]
    candidates.append((base_key, {}))
    existing_candidates = [
        (cache_key, versions)
        for cache_key, versions in candidates
        if (checkpoint_directory / f"{cache_key}{_CHECKPOINT_FILE_SUFFIX}").exists()
    ]
    if cache_key := find_current_key(base_key, config, existing_candidates):
        return checkpoint_directory / f"{cache_key}{_CHECKPOINT_FILE_SUFFIX}"

    # Training saves periodically, so only a finished checkpoint gets the name that a resume looks for.
    temporary_path = checkpoint_directory / f"{base_key}.part"
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    _, file_versions = config.call_with_file_tracking(
        lambda: train_agent(
            config.rig,
            out=temporary_path,
            agent=config.agent,
            steps=step_count,
            seed=seed,
            force=True,
            progress=progress,
        )
    )
    file_versions = omit_fingerprinted_sources(config, file_versions)
    cache_key = build_cache_key(base_key, config, file_versions)
    if file_versions:
        files.write_atomic(checkpoint_directory / f"{cache_key}.json", codec.encode_pretty(file_versions))
    return temporary_path.replace(checkpoint_directory / f"{cache_key}{_CHECKPOINT_FILE_SUFFIX}")


def _is_retrainable(config: TrialConfig) -> bool:
    [factory] = create_agent_factories(config.rig, [config.agent])
    return issubclass(factory.agent_class, Learner) and not factory.checkpoint
