"""Adam as a function of tensors, which compiles into the update and batches over agents with `vmap`."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.layers import normalize_weight_
from tqc_torchrl.objectives.loss import TQCLoss

Gradients = Sequence[Tensor | None]


class AdamState(NamedTuple):
    """The tensors of an Adam step over P parameters."""

    parameters: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: Tensor  # [P]
    hyperparameters: Tensor  # [5, P]: lr, beta1, beta2, eps, weight_decay


@torch.no_grad()
def apply_adam_(state: AdamState, gradients: Gradients, projection_mask: Sequence[bool]) -> None:
    """Take one AdamW step in place, then project the parameters in `projection_mask` to unit norm.

    A parameter whose gradient is None is skipped: a zero gradient would still apply its momentum.
    """
    start = 0
    for stop in range(1, len(gradients) + 1):  # One increment for each run of consecutive gradients.
        if gradients[stop - 1] is None:
            start = stop
        elif stop == len(gradients) or gradients[stop] is None:
            state.steps[start:stop].add_(1)
    rate, beta1, beta2, eps, weight_decay = state.hyperparameters.unbind(0)
    correction = (1 - beta2**state.steps).sqrt()
    step_size = rate * correction / (1 - beta1**state.steps)
    coefficients = torch.stack([1 - beta1, 1 - beta2, eps * correction, 1 - rate * weight_decay, step_size], -1)
    for index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        parameter, exp_avg, exp_avg_sq = state.parameters[index], state.exp_avgs[index], state.exp_avg_sqs[index]
        mean_weight, square_weight, epsilon, decay_factor, size = coefficients[index].unbind(0)
        exp_avg.add_((gradient - exp_avg).mul_(mean_weight))
        exp_avg_sq.add_((gradient * gradient).sub_(exp_avg_sq).mul_(square_weight))
        parameter.mul_(decay_factor).sub_((exp_avg * size).div_(exp_avg_sq.sqrt().add_(epsilon)))
        if projection_mask[index]:
            normalize_weight_(parameter)


def clip_gradients(gradients: Gradients, max_norm: Tensor | float) -> Gradients:
    """Scale `gradients` so that their joint norm is at most `max_norm`, as `clip_grad_norm_` does."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients if gradient is not None]).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp_max(1.0)
    return [None if gradient is None else gradient * scale for gradient in gradients]


class Adam(torch.optim.Optimizer):
    """Adam with decoupled weight decay, whose step `TQCStepper` compiles into the update.

    Hyperparameters in `param_groups` are copied to a tensor before each step, so changing them causes no
    recompilation. The state dict has the layout of `torch.optim.Adam`.
    """

    _tensors: AdamState | None
    _written_values: dict[tuple[int, int], float]
    _projections: Any  # An OrderedDict from a handle's id to its weights.

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = defaults.LEARNING_RATE,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for name in ("lr", "eps", "weight_decay"):
            if not 0 <= param_group[name] < math.inf:
                raise InputError(f"{name} must be finite and at least 0, got {param_group[name]}.")
        self._reset_tensors()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_projections": self._projections}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_tensors()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy `state_dict` into the existing tensors, so that captured graphs stay valid."""
        tensors = self._tensors
        super().load_state_dict(state_dict)
        if tensors is not None:
            self._copy_state_into(tensors)

    @property
    def has_step_hooks(self) -> bool:
        return bool(self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks)

    def register_projection(self, weights: Sequence[Tensor]) -> RemovableHandle:
        """Project `weights` to unit norm as part of each step."""
        handle = RemovableHandle(self._projections)
        self._projections[handle.id] = weights
        return handle

    def get_projection_mask(self) -> tuple[bool, ...]:
        projected_ids = {id(weight) for weights in self._projections.values() for weight in weights}
        return tuple(id(parameter) in projected_ids for parameter in get_parameters(self))

    def get_state(self) -> AdamState:
        """Return the live tensors, with the current hyperparameters of `param_groups` written into them."""
        state = self._tensors or self._allocate_state()
        start = 0
        for group_index, group in enumerate(self.param_groups):
            stop = start + len(group["params"])
            values = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
            for row, value in enumerate(values):
                if self._written_values.get((group_index, row)) != value:
                    self._written_values[group_index, row] = value
                    state.hyperparameters[row, start:stop].fill_(value)
            start = stop
        self._opt_called = True  # Schedulers warn unless `step` set this, and the compiled update bypasses `step`.
        return state

    def set_state(self, state: AdamState) -> None:
        """Use the tensors of `state` from now on. They may be views of tensors stacked over agents."""
        self._tensors, self._written_values = state, {}
        for index, parameter in enumerate(get_parameters(self)):
            moments = {"exp_avg": state.exp_avgs[index], "exp_avg_sq": state.exp_avg_sqs[index]}
            self.state[parameter] = {"step": state.steps[index], **moments}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        state = self.get_state()
        apply_adam_(state, [parameter.grad for parameter in state.parameters], self.get_projection_mask())
        return loss

    def _reset_tensors(self) -> None:
        self._tensors = None
        self._projections = getattr(self, "_projections", OrderedDict())

    def _allocate_state(self) -> AdamState:
        """Allocate on first use, when lazy layers have their shapes."""
        parameters = get_parameters(self)
        steps = parameters[0].new_zeros(len(parameters), dtype=torch.promote_types(parameters[0].dtype, torch.float32))
        exp_avgs, exp_avg_sqs = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
        return self._copy_state_into(AdamState(parameters, exp_avgs, exp_avg_sqs, steps, steps.repeat(5, 1)))

    def _copy_state_into(self, state: AdamState) -> AdamState:
        sources = [self.state.get(parameter, {}) for parameter in get_parameters(self)]
        self.set_state(state)
        for parameter, source in zip(get_parameters(self), sources, strict=True):
            for name, tensor in self.state[parameter].items():
                tensor.copy_(torch.as_tensor(source.get(name, 0)))
        return state


def get_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def assign_gradients(parameters: Sequence[Tensor], gradients: Gradients) -> None:
    """Set each `grad`, with its parameter's strides: fused optimizers traverse both in memory order.

    This must run outside the compiled function, because the compiler chooses the strides of its outputs.
    """
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None and gradient.stride() != parameter.stride():
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient


def get_state_format(optimizer: torch.optim.Optimizer) -> str:
    """Return a name that is equal for optimizers whose state dicts are interchangeable."""
    return "Adam" if isinstance(optimizer, Adam | torch.optim.Adam | torch.optim.AdamW) else type(optimizer).__name__


def load_optimizer_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], state_format: str) -> None:
    """Load a copy of `state_dict`, which may come from another device or another Adam implementation.

    `state_format` is the result of `get_state_format` for the optimizer that was saved.
    """
    saved_sizes, sizes = (
        [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    if state_format != get_state_format(optimizer) or saved_sizes != sizes:
        raise InputError(
            f"The saved optimizer is {state_format} with parameter groups of sizes {saved_sizes}; got "
            f"{type(optimizer).__name__} with {sizes}. Pass the original, or start a new run with init_from."
        )
    state_dict = copy.deepcopy(state_dict)
    for saved, current in zip(state_dict["param_groups"], optimizer.param_groups, strict=False):
        saved |= {name: current[name] for name in ("fused", "foreach", "capturable") if name in current}
        saved["lr"] = float(saved["lr"])
    optimizer.load_state_dict(state_dict)


def create_parameter_groups(
    loss: TQCLoss, actor_learning_rate: float | None = None, weight_decay: float = 0.0
) -> list[dict[str, Any]]:
    """Group the parameters of `loss` by their settings. `log_alpha` gets no weight decay.

    Saved optimizer state is positional, so the groups keep the order of `loss.parameters()`.
    """
    actor_ids = {id(parameter) for parameter in loss.actor_network_params.parameters()}

    def get_settings(parameter: Tensor) -> dict[str, float]:
        settings = {"weight_decay": 0.0 if parameter is loss.log_alpha else weight_decay} if weight_decay else {}
        if actor_learning_rate is not None and id(parameter) in actor_ids:
            settings["lr"] = actor_learning_rate
        return settings

    return [{"params": list(group), **settings} for settings, group in groupby(loss.parameters(), get_settings)]
