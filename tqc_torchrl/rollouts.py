"""The keys of a rollout: a TensorDict ``[env, time]``.

`IS_INIT` marks a step that does not continue its env's previous valid step, which truncates any open episode.
`MASK` is present only if some step is not a transition. `EPISODE_MASK`, if present, replaces it for episode
returns: a time-out without a final observation is no transition, but still ends an episode.
"""

from tensordict import TensorDictBase

REWARD, TERMINATED, DONE = ("next", "reward"), ("next", "terminated"), ("next", "done")
TRUNCATED, IS_INIT = ("next", "truncated"), "is_init"
TRAJECTORY_ID, ENV_INDEX, MASK = ("collector", "traj_ids"), ("collector", "env_index"), ("collector", "mask")
EPISODE_MASK = ("collector", "episode_mask")
INFO_VALUES = ("collector", "info_values")  # If present, one value per entry of `log_info_keys`, or NaN.
# Keys that start with "_" cannot collide with an observation's. `SequenceReplay` describes the last four.
RECURRENT_STATE, PAST_ACTIONS = "_recurrent_state", "_past_actions"
BURN_IN, SEQUENCE, FIRST_STEP, LAST_STEP = SEQUENCE_KEYS = "_burn_in", "_sequence", "_first_step", "_last_step"
# The optional standard normal policy noise of a batch, for s and for s'.
ACTION_NOISE = "action_noise"
NOISE_KEYS = (ACTION_NOISE, ("next", ACTION_NOISE))


def count_frames(rollout: TensorDictBase) -> int:
    mask = rollout.get(MASK, None)
    return rollout.numel() if mask is None else int(mask.cpu().numpy().sum())
