"""`check_collection`: compares a collector's and a replay buffer's transitions with a recording of the env."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from tqc_torchrl.analysis.checks.finding import Finding, Kind
from tqc_torchrl.analysis.checks.recording import RecordTransitions, Transition, read_episodes
from tqc_torchrl.envs.factory import EnvFactory, EnvLike, make_env
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox, get_batch_shape
from tqc_torchrl.replay.transitions import STEPS_TO_NEXT_OBSERVATION
from tqc_torchrl.rollouts import REWARD, TERMINATED
from tqc_torchrl.runtime import isolate_process_state

CollectorFactory = Callable[[Callable[[], gymnasium.Env]], Iterable[TensorDictBase]]
# Maps a serialized observation to each (episode, step index) at which it was recorded.
RecordingIndex = dict[bytes, list[tuple[Sequence[Transition], int]]]

_FRAMES_PER_ENV, _MAX_FRAMES, _MAX_CANDIDATES = 1_100, 50_000, 200
_FAULTS: dict[str, tuple[Kind, str]] = {
    "unmatched": ("rows", "match no env step, as when a transition spans a reset"),
    "non-finite": ("non-finite", "contain a NaN or an infinity that the env did not return"),
    "shifted action": ("action", "contain the action of the previous or next step"),
    "changed action": ("action", "contain an action that differs from the one that the env received"),
    "shifted reward": ("reward", "contain the reward of the previous or next step"),
    "wrong next observation": ("next observation", "have a next observation that their step did not return"),
    "spans episodes": ("next observation", "extend past the end of their episode"),
    "false termination": ("time limit", "are marked terminated where the env did not terminate, as at a time limit"),
    "missed termination": ("time limit", "are not marked terminated where the env terminated"),
}


def check_collection(
    env: EnvLike,
    collector: CollectorFactory | None = None,
    replay_buffer: ReplayBuffer | None = None,
    **env_kwargs: Any,
) -> list[Finding]:
    """Find incorrect transitions in a collector's batches, and in the samples of an initially empty `replay_buffer`.

    `collector` receives a function that builds the Gymnasium env, and returns a TorchRL collector or any iterable of
    batches. Its workers must run on this machine. The default is TorchRL's `Collector` with a random policy.

    >>> check_collection("Pendulum-v1", lambda make: [make_env(make, num_envs=2).rollout(50)])
    []
    """
    with isolate_process_state(seed=0), closing(EnvFactory(env, env_kwargs)) as env_factory:
        return _check_collection(env_factory, collector, replay_buffer)


def _check_collection(
    env_factory: EnvFactory, collector: CollectorFactory | None, replay_buffer: ReplayBuffer | None
) -> list[Finding]:
    if env_factory.is_instance or env_factory.is_torchrl or env_factory.is_vector:
        raise InputError("check_collection requires a Gymnasium id, or a function that builds one Gymnasium env.")
    if replay_buffer is not None and len(replay_buffer):
        raise InputError(f"replay_buffer must be empty, because the check fills it; it has {len(replay_buffer)} rows.")
    with tempfile.TemporaryDirectory() as directory:
        create_env = partial(RecordTransitions, env_factory, Path(directory))
        batches, box = _collect_batches((collector or _create_default_collector)(create_env), env_factory)
        recording: RecordingIndex = defaultdict(list)
        for episode in read_episodes(Path(directory)):
            for step, transition in enumerate(episode):
                recording[transition.observation].append((episode, step))
        if not recording:
            raise InputError("The collector never stepped an env built by the function that it received.")
        rows = [batch[batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))] for batch in batches]
        findings = list(_compare_rows(torch.cat(rows), "collector", recording, env_factory, box))
        if replay_buffer is not None and not findings:
            samples = _store_and_sample(replay_buffer, batches, rows)
            findings += _compare_rows(samples, "buffer", recording, env_factory, box)
    return findings


def _create_default_collector(create_env: Callable[[], gymnasium.Env]) -> Collector:
    return Collector(make_env(create_env), frames_per_batch=100, auto_register_policy_transforms=False)


def _collect_batches(collector: Any, env_factory: EnvFactory) -> tuple[list[TensorDictBase], ActionBox]:
    """Return the batches and the bounds of their actions, which a transform may have rescaled."""
    env, box, batches, frame_count = getattr(collector, "env", None), env_factory.box, [], 0
    if isinstance(env, EnvBase):
        box = ActionBox(env.full_action_spec, get_batch_shape(env.observation_spec))
    try:
        for batch in collector:
            batches.append(batch.detach().cpu().clone())
            frame_count += batch.numel()
            if frame_count >= min(_FRAMES_PER_ENV * max(2, batch.shape[:-1].numel()), _MAX_FRAMES):
                break
    finally:
        getattr(collector, "shutdown", lambda: None)()
    return batches, box


def _store_and_sample(
    buffer: ReplayBuffer, batches: list[TensorDictBase], rows: list[TensorDictBase]
) -> TensorDictBase:
    for batch in batches if buffer.storage.ndim > 1 else rows:
        buffer.extend(batch)
    batch_size = buffer.batch_size or 256
    batch_count = 1 + 4 * sum(map(len, rows)) // batch_size
    samples = torch.cat([buffer.sample(batch_size).cpu().reshape(-1) for _ in range(batch_count)])
    buffer.empty()
    return samples


def _compare_rows(
    rows: TensorDictBase, component: str, recording: RecordingIndex, env_factory: EnvFactory, box: ActionBox
) -> Iterator[Finding]:
    def get_column(key: Any) -> np.ndarray:
        if (values := rows.get(key, None)) is None:
            raise InputError(f"The {component}'s rows have no key {key!r}.")
        return values.float().reshape(len(rows), -1).numpy()

    keys = [field.path or field.key for field in env_factory.fields]
    observations = np.concatenate([get_column(key) for key in keys], 1)
    next_observations = np.concatenate([get_column(("next", key)) for key in keys], 1)
    unit_actions = box.to_unit(torch.from_numpy(get_column("action")).view(-1, *box.shape))
    half_range, center = env_factory.box.half_range.numpy(), env_factory.box.center.numpy()
    actions, action_tolerance = center + half_range * unit_actions.numpy(), 1e-4 * half_range.max()
    rewards, terminated = get_column(REWARD)[:, 0], get_column(TERMINATED)[:, 0]
    is_n_step = STEPS_TO_NEXT_OBSERVATION in rows
    n_steps = get_column(STEPS_TO_NEXT_OBSERVATION)[:, 0].astype(int) if is_n_step else np.ones(len(rows), int)

    def find_mismatches(row: int, episode: Sequence[Transition], step: int) -> list[str]:
        candidates, mismatches = [episode[step], *episode[max(step - 1, 0) : step + 2]], []
        action_matches = [np.allclose(actions[row], other.action, 0, action_tolerance) for other in candidates]
        if not action_matches[0]:
            mismatches.append("shifted action" if any(action_matches) else "changed action")
        if step + n_steps[row] > len(episode):
            return [*mismatches, "spans episodes"]
        reward_matches = [np.isclose(rewards[row], other.reward, rtol=1e-5, atol=0) for other in candidates]
        if n_steps[row] == 1 and not reward_matches[0]:
            unshifted = "changed reward" if np.isfinite(rewards[row]) else "non-finite"
            mismatches.append("shifted reward" if any(reward_matches) else unshifted)
        last = episode[step + n_steps[row] - 1]
        if not last.terminated and next_observations[row].tobytes() != last.next_observation:
            mismatches.append("wrong next observation")
        if terminated[row] != last.terminated:
            mismatches.append("false termination" if terminated[row] else "missed termination")
        return mismatches

    counts: Counter[str] = Counter()
    for row, observation in enumerate(observations):
        # An observation may occur several times; the occurrence with the fewest mismatches counts.
        occurrences = recording.get(observation.tobytes(), [])[:_MAX_CANDIDATES]
        unmatched = ["unmatched" if np.isfinite(observation).all() else "non-finite"]
        mismatches: list[str] = min([find_mismatches(row, *item) for item in occurrences] or [unmatched], key=len)
        counts.update(mismatches)
    if counts["unmatched"] > len(rows) / 2:
        message = f"The {component}'s observations differ from the env's, so its rows could not be checked."
        yield Finding("rows", False, f"{message} If a transform changes them, run the check without it.")
        return
    if (changed_count := counts["changed reward"]) > counts["shifted reward"]:
        del counts["shifted reward"]  # A scaled reward can match an adjacent step's by chance.
        message = f"{changed_count} of the {component}'s {len(rows)} rows have a reward that differs from the env's."
        yield Finding("reward", False, f"{message} This is expected if a transform changes rewards.")
    for name, (kind, description) in _FAULTS.items():
        if counts[name]:
            yield Finding(kind, True, f"{counts[name]} of the {component}'s {len(rows)} rows {description}.")
