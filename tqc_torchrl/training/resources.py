"""Thread counts and memory estimates, so that a run that cannot fit is refused before anything is allocated."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from tqc_torchrl.config.sections import RunConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.encoder import ImageEncoder
from tqc_torchrl.modules.layers import append_block_sizes
from tqc_torchrl.replay.sequences import MAX_TRANSITIONS_PER_SEQUENCE
from tqc_torchrl.runtime import get_available_memory, get_cpu_count
from tqc_torchrl.specs import Field

# Weights, targets, gradients, Adam's two moments, and two backups of all but the gradients.
_COPIES_PER_PARAMETER = 13
# The target, online and actor passes, with the intermediate values of their backward passes.
_COPIES_PER_ACTIVATION = 8


def choose_thread_count(config: RunConfig) -> int:
    """Leave a CPU to each asynchronous worker: torch's threads spin while they wait, so sharing one stalls them all."""
    collection = config.collection
    reserved = (collection.workers or 0) if collection.asynchronous and collection.collector == "process" else 0
    return config.runtime.threads or max(1, min(torch.get_num_threads(), get_cpu_count()) - reserved)


def estimate_learner_bytes(config: RunConfig, fields: Sequence[Field], action_size: int) -> tuple[int, int]:
    """Return the approximate bytes for the parameters and for the activations of one update."""
    network = config.network
    input_size = sum(ImageEncoder.feature_size if f.is_image else sum(f.counts) or f.size for f in fields)
    state_size, replay = (0 if network.recurrent == "none" else network.recurrent_size), config.replay
    step_size = sum(f.size for f in fields) + 3 * state_size
    transitions_per_sequence = min(replay.sequence_length, MAX_TRANSITIONS_PER_SEQUENCE)
    step_count = (replay.sequence_length + replay.burn_in) // transitions_per_sequence if state_size else 1
    gru_count, input_size = 3 * state_size * (input_size + action_size + state_size), input_size + state_size
    actor_sizes = [input_size, *append_block_sizes(network.actor_hidden, network.actor_blocks), 2 * action_size]
    critic_hidden = append_block_sizes(network.critic_hidden, network.critic_blocks)
    critic_sizes = [input_size + action_size, *critic_hidden, network.num_quantiles]
    actor_count, critic_count = (sum(map(math.prod, pairwise(sizes))) for sizes in (actor_sizes, critic_sizes))
    parameter_count = gru_count + actor_count + network.num_critics * critic_count
    row_size = sum(actor_sizes) + network.num_critics * sum(critic_sizes) + step_count * step_size
    return (
        4 * _COPIES_PER_PARAMETER * parameter_count,
        4 * _COPIES_PER_ACTIVATION * config.learner.batch_size * row_size,
    )


def validate_memory(config: RunConfig, fields: Sequence[Field], action_size: int, device: torch.device) -> None:
    parameter_bytes, activation_bytes = estimate_learner_bytes(config, fields, action_size)
    rollout_frames = min(config.collection.frames_per_batch, config.collection.frames)
    rollout_bytes = 2 * 4 * rollout_frames * (action_size + sum(f.size for f in fields))
    larger_cause = "batch_size" if activation_bytes > parameter_bytes else "critic_hidden, actor_hidden, num_quantiles"
    for subject, required, location, cause in (
        ("The update", parameter_bytes + activation_bytes, device, f"{larger_cause} or num_critics"),
        ("One rollout", rollout_bytes, torch.device("cpu"), "frames_per_batch"),
    ):
        if required > (available := get_available_memory(location)):
            raise InputError(
                f"{subject} needs about {required / 1e9:,.1f} GB, but {location} has {available / 1e9:,.1f} GB "
                f"available. Lower {cause}."
            )
