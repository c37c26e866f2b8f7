"""Overestimation in a single-state MDP, as in the TQC paper. It takes about two minutes on one core.

The reward is a noisy cosine of the action, and the policy is greedy. The critic's error at the greedy action enters
every target, and bootstrapping amplifies it by 1 / (1 - gamma) = 100. Three corrections are compared: the mean of
N critics, their minimum, and truncation of the pooled atoms of two critics.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import tyro
from scipy.stats import trim_mean
from torch import Tensor, nn
from tqdm import tqdm

from tqc_torchrl import functional
from tqc_torchrl.analysis.plots import write_figure
from tqc_torchrl.modules.layers import EnsembleLinear

GAMMA, NOISE_STD, BUFFER_SIZE, HIDDEN_SIZE, ATOM_COUNT = 0.99, 0.25, 50, 50, 25
REPLAY_ACTIONS, CANDIDATE_ACTIONS = torch.linspace(-1, 1, BUFFER_SIZE), torch.linspace(-1, 1, 2 * BUFFER_SIZE - 1)
METHOD_SIZES = {"mean": (1, 3, 10), "minimum": (2, 3, 6), "truncation": (0, 1, 2, 4, 8)}


def compute_mean_reward(action: Tensor) -> Tensor:
    return (0.6 + 0.3 * action) * torch.cos(5 * action)


def make_critics(seeds: int, count: int, outputs: int) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """Every seed's critics as one ensemble, and a function from actions to ``[count, seeds, actions, outputs]``."""
    layer = partial(EnsembleLinear, count * seeds)
    network = nn.Sequential(
        layer(1, HIDDEN_SIZE), nn.ReLU(), layer(HIDDEN_SIZE, HIDDEN_SIZE), nn.ReLU(), layer(HIDDEN_SIZE, outputs)
    )
    return network, lambda actions: network(actions.expand(count * seeds, -1)[..., None]).unflatten(0, (count, seeds))


def measure_errors(method: str, size: int, seeds: int, updates: int) -> Tensor:
    """The estimate minus the greedy policy's true value, ``[seeds, actions]``. `size` is N, or d for truncation."""
    torch.manual_seed(0)
    rewards = compute_mean_reward(REPLAY_ACTIONS) + NOISE_STD * torch.randn(seeds, BUFFER_SIZE)
    truncates = method == "truncation"
    network, critics = make_critics(seeds, *((2, ATOM_COUNT) if truncates else (size, 1)))
    optimizer, seed_indices = torch.optim.Adam(network.parameters(), 1e-2, fused=True), torch.arange(seeds)

    def compute_value(outputs: Tensor) -> Tensor:
        return outputs.amin((0, -1)) if method == "minimum" else outputs.mean((0, -1))

    for _ in range(updates):
        with torch.no_grad():
            outputs = critics(CANDIDATE_ACTIONS)
            greedy_outputs = outputs[:, seed_indices, compute_value(outputs).argmax(1), None]
            next_values = (
                functional.truncate(functional.pool(greedy_outputs), 2 * size)
                if truncates
                else compute_value(greedy_outputs)[..., None]
            )
            targets = rewards[..., None] + GAMMA * next_values
        if truncates:
            loss = functional.quantile_huber_loss(critics(REPLAY_ACTIONS), targets).loss
        else:
            loss = (critics(REPLAY_ACTIONS) - targets).square()
        optimizer.zero_grad()
        loss.mean(-1).sum().backward()
        optimizer.step()
    estimates = compute_value(critics(CANDIDATE_ACTIONS)).detach()
    greedy = CANDIDATE_ACTIONS[estimates.argmax(1), None]
    return estimates - (compute_mean_reward(CANDIDATE_ACTIONS) + GAMMA / (1 - GAMMA) * compute_mean_reward(greedy))


def main(out: Path = Path("bias_toy.png"), seeds: int = 10, updates: int = 3_000) -> dict[tuple[str, int], list[float]]:
    """Plot each method's bias and variance over the actions, as 10% trimmed means over the seeds."""
    with write_figure(out, (6.5, 4.5)) as figure:
        results, axes = {}, figure.subplots()
        for method, size in tqdm(
            [(method, size) for method, sizes in METHOD_SIZES.items() for size in sizes], disable=None
        ):
            errors = measure_errors(method, size, seeds, updates)
            bias, variance = results[method, size] = [trim_mean(x, 0.1) for x in (errors.mean(1), errors.var(1))]
            label = f"{'d' if method == 'truncation' else 'N'} = {size}"
            axes.annotate(label, (bias, variance), (4, 4), textcoords="offset points", fontsize="small")
            tqdm.write(f"{method:11}{label:8}bias {bias:+8.2f}   variance {variance:.4f}")
        for method, sizes in METHOD_SIZES.items():
            axes.plot(*zip(*(results[method, size] for size in sizes), strict=True), "o-", label=method)
        axes.axvline(0, color="gray", linewidth=1)
        axes.set(xlabel="bias", ylabel="variance of the error over actions", xscale="symlog", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.legend(frameon=False)
    print(f"Saved the figure to {out}")
    return results


if __name__ == "__main__":
    tyro.cli(main)
