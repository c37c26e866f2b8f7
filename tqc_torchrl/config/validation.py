"""Type conversion and validation of `TQCConfig` fields."""

import math
import operator
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from decimal import Decimal, InvalidOperation
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import tomli_w

from tqc_torchrl.config.tracking import validate_tracking_settings
from tqc_torchrl.errors import InputError

Config = TypeVar("Config", bound=Any)

_MINIMUMS = {
    **dict.fromkeys(["seed", "random_frames", "eval_every", "eval_episodes", "checkpoint_minutes", "weight_decay"], 0),
    **dict.fromkeys(["frames", "schedule_frames", "max_episode_steps", "frame_stack", "threads", "n_step"], 1),
    **dict.fromkeys(["batch_size", "policy_delay", "frames_per_batch", "num_envs", "workers", "buffer_size"], 1),
    **dict.fromkeys(
        ["num_critics", "num_quantiles", "critic_hidden", "actor_hidden", "sequence_length", "recurrent_size"], 1
    ),
    **dict.fromkeys(
        ["noise_scales", "pretrain_updates", "burn_in", "critic_blocks", "actor_blocks", "recency_bias"], 0
    ),
}
_MAXIMUMS = {
    **{"gamma": 1, "target_rate": 1, "demonstration_ratio": 1, "seed": 2**32 - 1, "num_envs": 65_536},
    **dict.fromkeys(["n_step", "frame_stack", "num_critics", "workers", "threads", "policy_delay"], 1_000),
    **dict.fromkeys(["sequence_length", "burn_in", "recurrent_size"], 4_096),
    "random_goal_fraction": 1,
    **dict.fromkeys(["critic_blocks", "actor_blocks", "recency_bias"], 50),
}
_POSITIVE_FIELDS = (
    *("learning_rate", "actor_learning_rate", "max_grad_norm", "target_rate", "huber_threshold"),
    *("drop_rate", "initial_alpha", "updates_per_frame", "updates_per_step", "worker_timeout"),
)
_MAX_HIDDEN_LAYERS = 100
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a finite number", bool: "true or false", str: "a string"}


def parse_integer(value: Any) -> int:
    """Parse an integer, also from forms such as 1e6 and 1_000_000."""
    try:
        number = Decimal(str(value))
        if number == number.to_integral_value() and abs(number) < 2**63:
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"{value!r} is not an integer")


def convert_field_types(config: Config) -> Config:
    """Return `config` with each value converted to its field's declared type."""
    if not isinstance(config.env, str):
        raise InputError("TQCConfig.env must be a string. Pass an env or a factory as make_trainer(config, env=...).")
    return replace(config, **{f.name: _convert_value(f.name, getattr(config, f.name), f.type) for f in fields(config)})


def validate_config(config: Any) -> None:
    """Raise `InputError` for a value out of range or an invalid combination. Preset values must be filled in."""
    validate_tracking_settings(config)
    _validate_limits(config)
    _validate_learning_settings(config)
    _validate_collector_settings(config)
    _validate_recurrent_settings(config)


def _validate_limits(config: Any) -> None:
    for name, minimum in _MINIMUMS.items():
        value = getattr(config, name)
        if value is not None and min(value if isinstance(value, tuple) else [value], default=minimum) < minimum:
            raise InputError(f"{name} must be at least {minimum}, got {value}.")
    for name in _POSITIVE_FIELDS:
        if (value := getattr(config, name)) is not None and value <= 0:
            raise InputError(f"{name} must be above 0, got {value}.")
    for name, maximum in (_MAXIMUMS | {"drop_per_critic": config.num_quantiles - 1}).items():
        if (value := getattr(config, name)) is not None and not 0 <= value <= maximum:
            raise InputError(f"{name} must be from {_MINIMUMS.get(name, 0)} to {maximum}, got {value:.12g}.")
    if max(len(config.critic_hidden), len(config.actor_hidden)) > _MAX_HIDDEN_LAYERS:
        raise InputError(f"critic_hidden and actor_hidden may have at most {_MAX_HIDDEN_LAYERS} layers.")
    for name in ("noise_correlation", "warm_up_correlation"):
        if not 0 <= getattr(config, name) < 1:
            raise InputError(f"{name} must be in [0, 1), got {getattr(config, name)}.")
    if not -1 < config.target_bias < 1:
        raise InputError(f"target_bias must be between -1 and 1, got {config.target_bias}.")
    for name in ("action_bounds", "noise_scales"):
        _validate_range(name, getattr(config, name))


def _validate_learning_settings(config: Any) -> None:
    for network in ("critic", "actor"):
        if getattr(config, f"{network}_blocks") and not getattr(config, f"{network}_hidden"):
            raise InputError(f"{network}_blocks requires at least one layer in {network}_hidden.")
    if config.recency_bias and config.prioritized:
        raise InputError("prioritized samples by TD error, so it requires recency_bias=0.")
    if config.auto_drop and set(config.noise_scales) - {1}:
        raise InputError("auto_drop measures the policy's own returns, so it requires noise_scales of 1 1.")
    if None not in (config.updates_per_frame, config.updates_per_step):
        raise InputError("Set either updates_per_frame or updates_per_step, not both.")
    if config.batch_size > config.buffer_size:
        raise InputError(f"batch_size ({config.batch_size}) is larger than buffer_size ({config.buffer_size}).")
    if config.hindsight and (config.n_step > 1 or config.frame_stack > 1 or config.stack_actions):
        raise InputError(
            "hindsight relabels single steps, so it requires n_step=1 and frame_stack=1, without stack_actions."
        )
    if config.init_from and config.init_policy:
        raise InputError("Set either init_from or init_policy, not both.")
    if config.init_replay and not config.init_from:
        raise InputError("init_replay requires init_from.")
    if config.target_return is not None and not config.eval_episodes:
        raise InputError("target_return requires evaluation, but eval_episodes is 0.")


def _validate_collector_settings(config: Any) -> None:
    if config.collector == "direct" and (config.workers or config.asynchronous or config.collector_devices):
        raise InputError("workers, asynchronous and collector_devices require the 'process' or 'ray' collector.")
    if config.realtime and (config.collector != "direct" or config.hindsight):
        raise InputError("realtime keeps the env in this process: it requires collector='direct', and no hindsight.")
    if config.workers and config.num_envs % config.workers:
        raise InputError(f"num_envs ({config.num_envs}) must be a multiple of workers ({config.workers}).")
    if config.workers and len(config.collector_devices) > config.workers:
        raise InputError(f"{config.workers} workers cannot use {len(config.collector_devices)} collector_devices.")


def _validate_recurrent_settings(config: Any) -> None:
    if config.recurrent == "none":
        for name in ("sequence_length", "burn_in", "recurrent_size"):
            if getattr(config, name) != getattr(type(config), name):
                raise InputError(f"{name} requires recurrent='gru'.")
    elif config.hindsight:
        raise InputError("hindsight relabels single steps, so it cannot be combined with recurrent.")
    elif config.auto_drop:
        raise InputError("auto_drop evaluates the critics on single steps, so it cannot be combined with recurrent.")


def _validate_range(name: str, bounds: Sequence[Any]) -> None:
    if name == "action_bounds" and not bounds:
        return
    if len(bounds) == 2:
        lows, highs = (bound if isinstance(bound, tuple) else (bound,) for bound in bounds)
        size = max(len(lows), len(highs))
        lows, highs = (bound * size if len(bound) == 1 else bound for bound in (lows, highs))
        if 0 < len(lows) == len(highs) and all(map(operator.le, lows, highs)):
            return
    form = ", each one number or one per dimension (-1,-2 1,2)" if name == "action_bounds" else ""
    raise InputError(f"{name} must be LOW HIGH with LOW <= HIGH{form}; got {list(bounds)}.")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _convert_value(name: str, value: Any, field_type: Any) -> Any:
    origin, arguments = get_origin(field_type), get_args(field_type)
    if origin in (Union, UnionType) and NoneType not in arguments:  # One number or a tuple of them.
        value = value.tolist() if hasattr(value, "tolist") else value
        value = value.strip("[]()").split(",") if isinstance(value, str) and "," in value else value
        return _convert_value(name, value, arguments[_is_sequence(value)])
    if origin in (Union, UnionType):
        return None if value is None else _convert_value(name, value, next(a for a in arguments if a is not NoneType))
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{name} must be one of {', '.join(arguments)}; got {value!r}.")
        return value
    if origin is tuple:
        return tuple(_convert_value(name, item, arguments[0]) for item in (value if _is_sequence(value) else [value]))
    if origin is dict:
        return _round_trip_table(name, value)
    try:
        if field_type is str:
            return str(value) if type(value).__name__ == "device" else os.fspath(value)
        if field_type is bool and isinstance(value, bool):
            return value
        if field_type is not bool and isinstance(value, Real | str) and not isinstance(value, bool):
            number = parse_integer(value) if field_type is int else float(value)
            if math.isfinite(number):
                return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be {_TYPE_DESCRIPTIONS[field_type]}, got {value!r}.")


def _round_trip_table(name: str, table: Any) -> dict[str, Any]:
    """Return `table` as it will be read from config.toml, so that a resumed run builds an identical env."""
    try:
        return tomllib.loads(tomli_w.dumps(_convert_containers(table)))
    except RecursionError as error:
        raise InputError(f"{name} is nested too deeply.") from error
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"{name} must be a table of numbers, strings, booleans and lists, got {table!r}. "
            "For other values, pass a factory as make_trainer(config, env=...)."
        ) from error


def _convert_containers(value: Any) -> Any:
    """Replace other mappings and sequences, such as Hydra's, with dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _convert_containers(item) for key, item in value.items()}
    return [_convert_containers(item) for item in value] if _is_sequence(value) else value
