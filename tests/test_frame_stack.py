"""`frame_stack` and `stack_actions` on every kind of env, and in the saved policy."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import assert_identical, make_tiny_config, run_training
from tensor_envs import CountingBatch, IsaacLab2Batch, IsaacLab3Batch, NextStepBatch

from tqc_torchrl import load_policy, make_env, make_trainer, resume_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.frame_stack import FrameStack, stack_fields
from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.demonstrations import load_demonstrations
from tqc_torchrl.rollouts import IS_INIT, MASK, PAST_ACTIONS, TERMINATED
from tqc_torchrl.specs import get_observation_fields

make_short_pendulum = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)


def make_vector_env(mode):
    return VectorWrapper(SyncVectorEnv([make_short_pendulum] * 2, autoreset_mode=mode))


ENVS = {
    "single": make_short_pendulum,
    "TorchRL": partial(make_env, make_short_pendulum, num_envs=2),
    **{mode.name: partial(make_vector_env, mode) for mode in AutoresetMode},
    **{cls.__name__: partial(cls, nan_env=3) for cls in (CountingBatch, IsaacLab2Batch, IsaacLab3Batch, NextStepBatch)},
}


def collect_steps(env, **settings):
    """Returns the policy, and the valid steps of each env in order."""
    settings |= dict(random_frames=0, noise_scales=(0, 0), frames=10_000, eval_episodes=0, frames_per_batch=8)
    bounds = (-3, 1) if "Batch" in env else ()
    with closing(make_trainer(make_tiny_config(**settings, action_bounds=bounds), env=ENVS[env])) as trainer:
        rollouts = [rollout for _, rollout in zip(range(16), trainer.rollout_source, strict=False)]
    masks = torch.cat([rollout.get(MASK, torch.ones(rollout.shape, dtype=torch.bool)) for rollout in rollouts], 1)
    return trainer.policy, torch.cat([rollout.exclude(MASK) for rollout in rollouts], 1)[masks]


@pytest.mark.parametrize(
    ("env", "frame_count", "stack_actions"),
    [*((env, 3, True) for env in ENVS), ("single", 1, True), ("NEXT_STEP", 2, False), ("IsaacLab3Batch", 2, False)],
)
def test_stacks_hold_the_latest_steps_of_one_episode_as_in_the_policy(env, frame_count, stack_actions):
    policy, steps = collect_steps(env, frame_stack=frame_count, stack_actions=stack_actions)
    field, box = policy.fields[0], policy.actor.box
    assert 2 < steps[IS_INIT].sum() < len(steps)
    for step in steps.unbind(0):
        stack, next_stack = (part[field.key].view(frame_count, -1) for part in (step, step["next"]))
        if step[IS_INIT]:
            policy.reset()
            frames, actions = [stack[-1]] * frame_count, [torch.zeros(1)] * frame_count
        assert torch.equal(stack, torch.stack(frames[-frame_count:]))
        frames.append(next_stack[-1])
        actions.append(box.to_unit(step["action"]))
        assert step[TERMINATED] or torch.equal(next_stack[:-1], stack[1:])
        if stack_actions:
            assert torch.equal(step[PAST_ACTIONS], torch.stack(actions[-frame_count - 1 : -1]))
            assert step[TERMINATED] or torch.equal(step["next", PAST_ACTIONS], torch.stack(actions[-frame_count:]))
        observation = {field.name: stack[-1]} if field.path else stack[-1]
        np.testing.assert_allclose(policy.act(observation), step["action"], atol=1e-5)


def test_demonstrations_get_the_same_stacks():
    _, steps = collect_steps("single", frame_stack=3, stack_actions=True)
    factory = EnvFactory(make_short_pendulum, frame_stack=3, stack_actions=True)
    arrays = {"observations": steps["observation"][:, -1], "next_observations": steps["next", "observation"][:, -1]}
    arrays |= {
        "actions": steps["action"],
        "rewards": steps["next", "reward"][:, 0],
        "terminals": steps[TERMINATED][:, 0],
    }
    loaded = load_demonstrations(arrays, factory.fields, factory.box, factory.action_layout, 3)[0]
    for key in ("observation", PAST_ACTIONS, ("next", PAST_ACTIONS)):
        assert torch.equal(loaded[key], steps[key])


def test_discrete_and_image_fields_stack_like_gymnasium():
    spaces = gymnasium.spaces
    space = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), mode=spaces.Discrete(3, start=1))
    fields = stack_fields(get_observation_fields(space), 2, None)
    assert fields == get_observation_fields(gymnasium.vector.utils.batch_space(space, 2))
    first, second = ([np.asarray(field.read(space.sample())) for field in fields] for _ in range(2))
    stack = FrameStack(fields, 2, None)
    for actual, *expected in zip(stack.push(stack.start(first), second, None), first, second, strict=True):
        np.testing.assert_array_equal(actual, np.stack(expected), strict=True)


def test_run_with_stacked_actions_resumes_exactly_and_evaluates():
    settings = dict(frame_stack=2, stack_actions=True, schedule="constant", max_episode_steps=60)
    expected = run_training(**settings, out="whole")
    run_training(**settings, frames=200)
    (actual := resume_trainer("run", frames=300)).train()
    assert_identical(actual.loss_module.state_dict(), expected.loss_module.state_dict())
    assert evaluate_run("run/policy.npz", 1, env=make_short_pendulum).lengths.tolist() == [5]
    policy = load_policy("run")
    policy.act(np.zeros((2, 3)))
    with pytest.raises(InputError, match="reset"):
        policy.act(np.zeros(3))
