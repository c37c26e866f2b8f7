"""Converts sb3-contrib's training settings, and lists those that have no exact equivalent."""

from typing import Any

from tqc_torchrl.training.sb3.archive import SavedModel, get_class_name, is_pickled, list_literals
from tqc_torchrl.training.sb3.networks import read_alpha

_RENAMED_SETTINGS = {
    "seed": "seed",
    "gamma": "gamma",
    "tau": "target_rate",
    "batch_size": "batch_size",
    "buffer_size": "buffer_size",
    "learning_starts": "random_frames",
    "target_entropy": "target_entropy",
    "top_quantiles_to_drop_per_net": "drop_per_critic",
    "n_envs": "num_envs",
}
# The names of the schedule classes and closures of sb3 and of the RL Zoo.
_SCHEDULES = {
    **dict.fromkeys(["ConstantSchedule", "constant_fn.<locals>.func"], "constant"),
    **dict.fromkeys(["LinearSchedule", "SimpleLinearSchedule", "linear_schedule.<locals>.func"], "linear"),
}
_REPLAY_BUFFERS = ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer", "HerReplayBuffer")
# At these values, sb3's replay buffers behave as `RingReplay` does.
_NEUTRAL_REPLAY_OPTIONS = {"n_sampled_goal": 4, "handle_timeout_termination": True}

Conversion = tuple[dict[str, Any], list[str]]


def convert_settings(model: SavedModel) -> Conversion:
    """Return `TQCConfig` settings, and the sb3 settings that were not converted exactly. None affects the networks."""
    settings = {name: model.get_value(saved_name) for saved_name, name in _RENAMED_SETTINGS.items()}
    settings["frames"] = model.get_value("_total_timesteps") or None
    inexact_names: list[str] = []
    for convert in (_convert_alpha, _convert_optimizer, _convert_update_rate, _convert_replay):
        values, names = convert(model)
        settings, inexact_names = settings | values, inexact_names + names
    if settings["buffer_size"] < settings["batch_size"]:  # The RL Zoo loads models with buffer_size=1.
        settings["buffer_size"], inexact_names = None, [*inexact_names, "buffer_size"]
    inexact_names += ["action_noise"] * bool(model.get_value("action_noise"))
    return {name: value for name, value in settings.items() if value is not None}, inexact_names


def _convert_alpha(model: SavedModel) -> Conversion:
    setting = str(model.get_value("ent_coef"))
    if setting.startswith("auto"):
        return {"initial_alpha": float(setting[5:]) if "_" in setting else None}, []
    return {"initial_alpha": float(f"{read_alpha(model):.7g}"), "fixed_alpha": True}, []


def _convert_optimizer(model: SavedModel) -> Conversion:
    options, rate = model.get_value("policy_kwargs", {}), model.get_value("learning_rate")
    inexact_names = [name for name in ("optimizer_class", "optimizer_kwargs") if options.get(name)]
    if not is_pickled(rate):
        return {"learning_rate": rate or None}, inexact_names
    # In each of the known schedules, the initial rate is the first float.
    literals = list_literals(rate)
    schedule = next(
        (_SCHEDULES[literal] for literal in literals if isinstance(literal, str) and literal in _SCHEDULES), None
    )
    initial_rate, *other_floats = [literal for literal in literals if isinstance(literal, float)] or [0.0]
    is_modified_closure = bool(other_floats) and rate[":type:"] == "<class 'function'>"
    if schedule is None or initial_rate <= 0 or is_modified_closure:
        return {}, [*inexact_names, "the learning rate schedule"]
    settings = {"learning_rate": initial_rate, "schedule": schedule}
    return settings, inexact_names + ["the final learning rate"] * (schedule == "linear")


def _convert_update_rate(model: SavedModel) -> Conversion:
    frequency, gradient_steps = model.get_value("train_freq"), model.get_value("gradient_steps")
    inexact_names = ["target_update_interval"] * (model.get_value("target_update_interval", 1) != 1)
    literals = list_literals(frequency) if is_pickled(frequency) else [frequency]  # An integer before sb3 1.0.
    step_count = next(literal for literal in literals if isinstance(literal, int))
    if "episode" in literals or step_count < 1:
        return {}, [*inexact_names, "train_freq in episodes"]
    frames_per_batch = step_count * model.get_value("n_envs", 1)
    updates_per_frame = gradient_steps / frames_per_batch if gradient_steps > 0 else 1.0
    settings = {"frames_per_batch": frames_per_batch, "updates_per_frame": updates_per_frame}
    return settings, inexact_names + ["gradient_steps=0"] * (gradient_steps == 0)


def _convert_replay(model: SavedModel) -> Conversion:
    buffer_class, options = model.get_value("replay_buffer_class"), model.get_value("replay_buffer_kwargs", {})
    name = get_class_name(buffer_class).rpartition(".")[2] if buffer_class else "ReplayBuffer"
    inexact_names = [key for key, value in _NEUTRAL_REPLAY_OPTIONS.items() if options.get(key, value) != value]
    if not str(options.get("goal_selection_strategy", "future")).lower().endswith("future"):
        inexact_names.append("goal_selection_strategy")
    # sb3 ignores its n_steps argument unless it has chosen this buffer for it.
    settings = {"n_step": options.get("n_steps", 3) if name == "NStepReplayBuffer" else 1}
    return settings | {"hindsight": name == "HerReplayBuffer"}, inexact_names + [name] * (name not in _REPLAY_BUFFERS)
