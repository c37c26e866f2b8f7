"""The TQC loss, a drop-in replacement for `torchrl.objectives.TQCLoss`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.objectives import ValueEstimators
from torchrl.objectives.utils import dispatch_value_estimator
from torchrl.objectives.value import TD0Estimator

from tqc_torchrl import defaults, functional
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.adapters import adapt_actor, adapt_critic
from tqc_torchrl.modules.encoder import find_normalized_fields, update_normalizers
from tqc_torchrl.modules.reward_scale import RewardScale
from tqc_torchrl.objectives.networks import ActorCriticLoss
from tqc_torchrl.precision import use_update_precision
from tqc_torchrl.private_api import assert_on_device
from tqc_torchrl.rollouts import ACTION_NOISE, NOISE_KEYS

# If a batch has this key, `forward` replaces its value with the online critics' ``[*batch, N, M]`` atoms.
ATOMS_KEY = "_atoms"


class TQCLoss(ActorCriticLoss):
    """Truncated Quantile Critics. Backpropagate once through the sum of the three ``loss_*`` outputs.

    It takes the arguments of `torchrl.objectives.TQCLoss`; `qvalue_network` may also be a `QuantileCritic` or a plain
    `nn.Module`. Log-probabilities, and therefore `target_entropy`, refer to the [-1, 1] action box.
    `top_quantiles_to_drop_per_net` may be fractional. It, `huber_threshold` and `target_entropy` can be changed
    without recompilation. Terminal observations never affect the result, regardless of `skip_done_states`.
    With a `reward_scale`, the critics, alpha and `huber_threshold` use scaled rewards, while `quantiles` and
    `compute_target` return values in the env's units.

    >>> from tqc_torchrl import PolyakUpdate, QuantileCritic, make_actor
    >>> loss = TQCLoss(make_actor(3, 1), QuantileCritic(3, 1, num_critics=2, hidden_sizes=[32]))
    >>> updater = PolyakUpdate(loss)
    >>> next_step = {"observation": torch.randn(8, 3), "reward": torch.randn(8, 1)}
    >>> next_step["terminated"] = torch.zeros(8, 1, dtype=torch.bool)
    >>> batch = TensorDict(observation=torch.randn(8, 3), action=torch.zeros(8, 1), next=next_step, batch_size=8)
    >>> sorted(loss(batch).keys())
    ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
    >>> loss.quantiles(batch).shape, loss.compute_target(batch).shape
    (torch.Size([2, 8, 25]), torch.Size([8, 46]))
    """

    @dataclass
    class _AcceptedKeys:
        action: NestedKey = "action"
        value: NestedKey = "state_value"
        state_action_value: NestedKey = "state_action_value"
        log_prob: NestedKey = "action_log_prob"
        priority: NestedKey = "td_error"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD0
    _schedulable_buffers = frozenset({"alpha_init", "log_alpha", "min_log_alpha", "max_log_alpha"})
    host_only_attributes = ("_drop_setting", "_huber_setting")  # A CUDA graph reads their tensor copies instead.
    _target_entropy: Tensor
    _drop_per_critic: Tensor
    _huber_threshold: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        num_qvalue_nets: int | None = None,
        top_quantiles_to_drop_per_net: float = defaults.DROP_PER_CRITIC,
        alpha_init: float = defaults.INITIAL_ALPHA,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: Literal["auto"] | float = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: Literal["none", "mean", "sum"] | None = None,
        deactivate_vmap: bool = False,
        skip_done_states: bool = False,
        use_prioritized_weights: Literal["auto"] | bool = "auto",
        scalar_output_mode: Literal["exclude", "non_tensor"] | None = None,
        huber_threshold: float = defaults.HUBER_THRESHOLD,
        reward_scale: RewardScale | None = None,
    ) -> None:
        if reduction not in (None, "none", "mean", "sum"):
            raise InputError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")
        actor, action_key, action_size = adapt_actor(actor_network, action_spec)
        critic = adapt_critic(
            qvalue_network,
            num_qvalue_nets,
            actor_network,
            separate_losses=separate_losses,
            use_vmap=not deactivate_vmap,
        )
        super().__init__(actor, actor_network, critic, delay_qvalue)
        self.reduction, self.scalar_output_mode = reduction or "mean", scalar_output_mode
        self.use_prioritized_weights, self.skip_done_states = use_prioritized_weights, skip_done_states
        self.fixed_alpha = fixed_alpha
        device = next(self.parameters()).device
        self._register_temperature(alpha_init, min_alpha, max_alpha, device)
        self.reward_scale = reward_scale and reward_scale.to(device)
        for name in ("_drop_per_critic", "_huber_threshold"):
            self.register_buffer(name, torch.zeros((), device=device), persistent=False)
        self.top_quantiles_to_drop_per_net, self.huber_threshold = top_quantiles_to_drop_per_net, huber_threshold
        self.make_value_estimator()
        self.set_keys(action=action_key, log_prob=actor_network.log_prob_keys[0])
        self.has_automatic_entropy = target_entropy == "auto"
        entropy = -action_size if target_entropy == "auto" else target_entropy
        self.register_buffer("_target_entropy", torch.tensor(float(entropy), device=device))  # TorchRL saves it.

        self._state_keys = tuple(dict.fromkeys([*actor_network.in_keys, *self.qvalue_network.in_keys]))
        self._init_keys = [key for key in self._state_keys if (key if isinstance(key, str) else key[-1]) == "is_init"]
        self._normalized_fields = find_normalized_fields([actor_network, self.qvalue_network])
        # The size of "action_noise", or None if the actor takes none or an observation has that key.
        self.noise_size = None if ACTION_NOISE in self._state_keys else actor.noise_size
        self._is_initialized = self.has_builtin_networks

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the three losses, ``alpha`` and ``entropy``, and write ``td_error`` into `tensordict`.

        If `tensordict` has standard normal ``"action_noise"`` and ``("next", "action_noise")``, an actor from
        `make_actor` uses them instead of drawing random numbers.
        """
        with use_update_precision(self.device, tf32=False):
            critic_batch, actor_batch = self._share_image_features(tensordict)
            loss_qvalue, critic_metadata = self.qvalue_v2_loss(critic_batch)
            loss_actor, actor_metadata = self.actor_loss(actor_batch)
        tensordict.set(self.tensor_keys.priority, critic_metadata["td_error"])
        if "atoms" in critic_metadata and tensordict.get(ATOMS_KEY, None) is not None:
            tensordict.set(ATOMS_KEY, critic_metadata["atoms"])
        log_prob = actor_metadata["log_prob"].detach()
        loss_alpha = self.apply_reduction(self.alpha_loss(log_prob), tensordict)
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha}
        scalars = {"alpha": self.alpha, "entropy": -log_prob.mean()}
        if self.reduction != "none":
            return TensorDict(losses | scalars, batch_size=[])
        output = TensorDict(losses, batch_size=tensordict.batch_size)
        if self.scalar_output_mode == "non_tensor":
            for name, value in scalars.items():
                output.set_non_tensor(name, value)
        return output

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the sum of the critics' losses, with their ``atoms`` and ``td_error``.

        ``td_error`` is the largest mean absolute error of any critic.
        """
        self.initialize(tensordict)
        targets, next_batch = self._compute_pooled_targets(tensordict)
        atoms = self._call_critic(tensordict, "online", next_batch)
        drop_count = self._drop_per_critic * self.num_qvalue_nets
        loss, error = functional.quantile_huber_loss(atoms, targets, drop_count, self._huber_threshold)
        metadata = {"td_error": error.amax(0), "atoms": atoms.detach().movedim(0, -2)}
        return self.apply_reduction(loss.sum(0), tensordict), metadata

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor loss, which uses the mean of all atoms without truncation, and ``log_prob``."""
        batch, log_prob = self.sample_action(tensordict)
        value = self._call_critic(batch, "frozen", mean_only=True).mean((0, -1))
        return self.apply_reduction(self.alpha * log_prob - value, tensordict), {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return the unreduced temperature loss, which raises alpha while the entropy is below its target."""
        return -self._get_bounded_log_alpha() * (log_prob + self._target_entropy)

    def sample_action(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """Return a copy of `tensordict` with a reparameterized action from the actor, and its log-probability."""
        self.initialize(tensordict)
        return self._call_actor(tensordict, self._get_noise(tensordict), update_running_stats=True)

    def apply_reduction(self, loss: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Reduce a ``[*batch]`` loss according to `reduction`, with the priority weights and masks in `tensordict`."""
        return self._reduce_loss(loss, tensordict, weights=self._maybe_get_priority_weight(tensordict))

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Return the target atoms that remain after truncation, ``[*batch, K]``, in ascending order."""
        self.initialize(tensordict)
        targets, _ = self._compute_pooled_targets(tensordict)
        return functional.truncate(targets, self._drop_setting * self.num_qvalue_nets) * self.reward_unit

    def quantiles(self, tensordict: TensorDictBase) -> Tensor:
        """Return the online critics' atoms, ``[N, *batch, M]``. Gradients reach the inputs, but not the critics."""
        self.initialize(tensordict)
        return self._call_critic(tensordict, "frozen") * self.reward_unit

    def explore(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """Return a copy of `tensordict` with a sampled action, and ``-alpha * log_prob`` in the env's reward units."""
        batch, log_prob = self._call_actor(tensordict, self._get_noise(tensordict), update_running_stats=False)
        return batch, -self.alpha * self.reward_unit * log_prob

    def observe(self, rollout: TensorDictBase) -> None:
        """Update the observation normalizers and the reward scale. Call it once per ``[*envs, time]`` rollout."""
        update_normalizers(self._normalized_fields, rollout)
        if self.reward_scale is not None:
            self.reward_scale.observe(rollout, reward_key=self.tensor_keys.reward, done_key=self.tensor_keys.done)

    def initialize(self, tensordict: TensorDictBase) -> None:
        """Adapt to users' modules on the first batch: lazy layer sizes, the action size and vmap support.

        The first use of the loss calls this. Call it beforehand to keep it out of a compiled function.
        """
        if self._is_initialized:
            return
        if self._has_lazy_layers:
            self._materialize_lazy_layers(tensordict)
        batch, action_keys = tensordict, self.actor_network.dist_sample_keys
        if not torch.compiler.is_compiling():
            with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                batch, _ = self._call_actor(tensordict, None, update_running_stats=False)
                if all(batch.get(key, None) is not None for key in self.qvalue_network.in_keys):
                    self._call_critic(batch, "frozen")
        # A spec cannot distinguish the dimensions of a batched env from those of an action, but a batch can.
        actions = batch.select(*action_keys, strict=False).values(True, True)
        action_size = sum([action.shape[batch.ndim :].numel() for action in actions])
        if self.has_automatic_entropy and action_size:
            self._target_entropy.fill_(-action_size)
        self._is_initialized = True

    def clamp_log_alpha(self) -> None:
        """Project `log_alpha` onto its bounds in place. ``loss(batch)`` does so first; `forward` does not."""
        if self.max_log_alpha is not None:
            with torch.no_grad():
                self.log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set the discount, as in ``make_value_estimator(gamma=0.98)``. TQC supports only the TD(0) estimator."""
        value_type, settings = self._prepare_value_estimator_kwargs(value_type, **hyperparams)
        if value_type is not None:
            settings = {"value_network": None, "device": self.device, **settings}
            dispatch_value_estimator(self, value_type, supported=[ValueEstimators.TD0], **settings)
        self._forward_value_estimator_keys()
        return self

    @property
    def alpha(self) -> Tensor:
        """The temperature, without gradient."""
        return self._get_bounded_log_alpha().detach().exp()

    @property
    def _alpha(self) -> Tensor:
        """TorchRL's documented name for the temperature. As there, reading it clamps `log_alpha`."""
        _clamp_registered_log_alpha(self)
        return self.alpha

    @property
    def top_quantiles_to_drop_per_net(self) -> float:
        return self._drop_setting

    @top_quantiles_to_drop_per_net.setter
    def top_quantiles_to_drop_per_net(self, drop_count: float) -> None:
        _validate_drop_count(drop_count, self._critic.num_quantiles)
        self._drop_setting = drop_count
        self._drop_per_critic.fill_(drop_count)

    @property
    def huber_threshold(self) -> float:
        return self._huber_setting

    @huber_threshold.setter
    def huber_threshold(self, threshold: float) -> None:
        if not 0 < threshold < math.inf:
            raise InputError(f"huber_threshold must be finite and greater than 0, got {threshold}.")
        self._huber_setting = threshold
        self._huber_threshold.fill_(threshold)

    @property
    def target_entropy(self) -> Tensor:
        return self._target_entropy

    @target_entropy.setter
    def target_entropy(self, entropy: float) -> None:
        self.has_automatic_entropy = False
        self._target_entropy.fill_(entropy)

    @property
    def reward_unit(self) -> Tensor | float:
        """The env reward that corresponds to 1 for the critics and alpha."""
        return 1.0 if self.reward_scale is None else self.reward_scale.value

    @property
    def device(self) -> torch.device:
        return self.log_alpha.device

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, actor_keys, critic_keys = self.tensor_keys, self.actor_network.in_keys, self.qvalue_network.in_keys
        observation_keys = [key for key in critic_keys if key not in (*self.actor_network.out_keys, keys.action)]
        next_keys = [("next", key) for key in (keys.reward, keys.done, keys.terminated, *actor_keys, *observation_keys)]
        return list(dict.fromkeys(map(unravel_key, [keys.action, *next_keys, *actor_keys, *critic_keys])))

    @property
    def optional_keys(self) -> list[NestedKey]:
        """The keys that the loss reads only if a batch has them."""
        steps_key = self.value_estimator.tensor_keys.steps_to_next_obs
        noise_keys = () if self.noise_size is None else NOISE_KEYS
        return [steps_key, self.tensor_keys.priority_weight, *self._loss_mask_keys(), *noise_keys]

    @property
    def out_keys(self) -> list[NestedKey]:
        return self.__dict__.get("_out_keys", ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"])

    @out_keys.setter
    def out_keys(self, keys: list[NestedKey]) -> None:
        self._out_keys = keys

    def _get_noise(self, batch: TensorDictBase) -> Tensor | None:
        return None if self.noise_size is None else batch.get(ACTION_NOISE, None)

    def _get_bounded_log_alpha(self) -> Tensor:
        log_alpha = self.log_alpha
        if self.max_log_alpha is None:
            return log_alpha
        # The value is clamped but the gradient is not, which equals TorchRL's in-place clamp.
        return log_alpha.detach().clamp(self.min_log_alpha, self.max_log_alpha) + (log_alpha - log_alpha.detach())

    @torch.no_grad()
    def _compute_pooled_targets(self, batch: TensorDictBase) -> tuple[Tensor, TensorDictBase]:
        """Return one unsorted target per pooled atom, and the batch of (s', a')."""
        keys, estimator = self.tensor_keys, self.value_estimator
        terminated = batch.get(("next", keys.terminated), None)
        terminated = (batch["next", keys.done] if terminated is None else terminated).reshape(batch.shape).bool()
        next_batch = batch["next"].copy()
        _replace_terminal_observations(next_batch, batch, self._state_keys, terminated)
        for key in self._init_keys:  # A sampler marks where slices start only at the root.
            next_batch.set(key, batch[key])
        next_batch, log_prob = self._call_actor(next_batch, self._get_noise(next_batch), update_running_stats=False)
        atoms = self._call_critic(next_batch, "target", batch)
        if self._critic.num_quantiles is None:
            self._validate_drop_count_against(atoms.shape[-1])
        if self.reward_scale is not None:
            # Extreme quantiles bootstrap from extreme targets, so they can diverge without a bound.
            atoms = self.reward_scale.clamp_atoms(atoms, batch["next", keys.reward], estimator.gamma)
        pooled, entropy_bonus = functional.pool(atoms), -self.alpha * log_prob
        reward = batch["next", keys.reward].reshape(batch.shape) / self.reward_unit
        steps = batch.get(estimator.tensor_keys.steps_to_next_obs, None)
        if type(estimator) is TD0Estimator and not estimator.average_rewards:
            discount = estimator.gamma if steps is None else estimator.gamma ** steps.reshape(batch.shape)
            return functional.soft_target(pooled, reward, terminated, discount, entropy_bonus), next_batch
        inputs = {("next", keys.reward): reward, ("next", keys.terminated): terminated, ("next", keys.done): terminated}
        inputs |= {} if steps is None else {estimator.tensor_keys.steps_to_next_obs: steps}
        inputs = {key: value.reshape(*batch.shape, 1).expand_as(pooled) for key, value in inputs.items()}
        next_value = pooled + entropy_bonus[..., None]
        return estimator.value_estimate(TensorDict(inputs, batch.shape), next_value=next_value), next_batch

    def _validate_drop_count_against(self, num_quantiles: int) -> None:
        if torch.compiler.is_compiling():
            # Reading the Python number would recompile whenever it changes.
            assert_on_device(self._drop_per_critic <= num_quantiles - 1, _describe_drop_range(num_quantiles))
        else:
            _validate_drop_count(self._drop_setting, num_quantiles)

    def _register_temperature(
        self, alpha_init: float, min_alpha: float | None, max_alpha: float | None, device: torch.device
    ) -> None:
        if not alpha_init > 0 or max_alpha == 0 or not 0 <= (min_alpha or 0) <= (max_alpha or math.inf):
            raise InputError(
                "alpha_init and max_alpha must be greater than 0, and min_alpha from 0 to max_alpha; "
                f"got alpha_init={alpha_init}, min_alpha={min_alpha}, max_alpha={max_alpha}."
            )
        if min_alpha and not max_alpha:
            max_alpha = 1e9  # TorchRL's default, so that state dicts are interchangeable.
        for name, bound in (("min_log_alpha", min_alpha), ("max_log_alpha", max_alpha)):
            self.register_buffer(name, torch.tensor(math.log(bound), device=device) if bound else None)
        self.register_buffer("alpha_init", torch.tensor(float(alpha_init), device=device))
        log_alpha = torch.tensor(math.log(alpha_init), device=device)
        if self.fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.register_parameter("log_alpha", nn.Parameter(log_alpha))
        if max_alpha:
            self.register_forward_pre_hook(_clamp_registered_log_alpha)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # TorchRL's loss has no value estimator to save before its first use.
        for name, value in self.value_estimator.state_dict().items():
            state_dict.setdefault(f"{prefix}_value_estimator.{name}", value)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _clamp_registered_log_alpha(loss: TQCLoss, *_: Any) -> None:
    """Keep `log_alpha` bounded in a plain training loop, without modifying a tensor that `functional_call` passed."""
    if isinstance(loss.log_alpha, nn.Parameter):
        loss.clamp_log_alpha()


def _replace_terminal_observations(
    next_batch: TensorDictBase, batch: TensorDictBase, keys: Sequence[NestedKey], terminated: Tensor
) -> None:
    """Replace terminal observations, which may be NaN, with the current ones, which are also safe for batch norm."""
    for key in keys:
        value, current = next_batch.get(key, None), batch.get(key, None)
        if isinstance(value, TensorDictBase) and current is not None:
            _replace_terminal_observations(value, current, list(value.keys()), terminated)
        elif isinstance(value, Tensor) and value.is_floating_point() and current is not None:
            is_terminal = terminated.reshape(terminated.shape + (1,) * (value.ndim - terminated.ndim))
            next_batch.set(key, torch.where(is_terminal, current, value))


def _describe_drop_range(num_quantiles: int | None) -> str:
    maximum = "one less than the number of quantiles" if num_quantiles is None else num_quantiles - 1
    return f"top_quantiles_to_drop_per_net must be from 0 to {maximum}"


def _validate_drop_count(drop_count: float, num_quantiles: int | None) -> None:
    if not 0 <= drop_count <= (num_quantiles or math.inf) - 1:
        raise InputError(f"{_describe_drop_range(num_quantiles)}, got {drop_count}.")
