"""The update rate that a machine would reach if an update consisted only of matrix multiplications at peak rate."""

import time
from itertools import pairwise

import torch
from cases import ACTOR_HIDDEN, Case

from tqc_torchrl.precision import use_update_precision


def count_update_flops(case: Case) -> int:
    """Count the floating-point operations of the matrix multiplications that an update requires."""
    env, hidden_sizes = case.make_env(), case.critic_hidden
    observation_size, action_size = env.observation_space.shape[0], env.action_space.shape[0]
    critic_sizes = [observation_size + action_size, *hidden_sizes, case.num_quantiles]
    first, *middle, last = (inputs * outputs for inputs, outputs in pairwise(critic_sizes))
    forward = first + sum(middle) + last
    # The target pass; the online pass and both of its gradients; the actor's pass and its action gradient.
    critic = forward + (3 * forward - first) + (first + 2 * sum(middle) + action_size * hidden_sizes[0])
    actor_sizes = [observation_size, *ACTOR_HIDDEN, 2 * action_size]
    actor_first, *actor_rest = (inputs * outputs for inputs, outputs in pairwise(actor_sizes))
    actor = 3 * actor_first + 4 * sum(actor_rest)
    return 2 * case.batch_size * (case.num_critics * critic + actor)


def measure_peak_flops(device: str) -> float:
    """Return the best rate of 30 large matrix multiplications, at the precision of the update."""
    size = 2048 if device == "cpu" else 8192
    matrix, peak_flops = torch.randn(size, size, device=device), 0.0
    with use_update_precision(torch.device(device)):
        for _ in range(30):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            peak_flops = max(peak_flops, 2 * size**3 / (time.perf_counter() - start))
    return peak_flops
