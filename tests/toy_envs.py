"""Small envs with known transitions and known optimal policies."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces


def make_box(low, high, *shape):
    return spaces.Box(np.float32(low), np.float32(high), shape)


class Counting(gymnasium.Env):
    """Observes (env id, episode, step, last action). Even episodes terminate, and odd ones are truncated.

    It reuses one array for all observations, as some real envs do.
    """

    action_space = make_box(2, 5, 1)
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self):
        self.state = np.array([0.0, -1, 0, 0])

    @staticmethod
    def get_episode_length(env_id, episode):
        return 1 + (env_id + 3 * episode) % 7

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.state[:2] = seed % 1_000_003, -1
        self.state[1:] = self.state[1] + 1, 0, 0
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state[2:] = self.state[2] + 1, action[0]
        env_id, episode, step, _ = self.state
        done = step == self.get_episode_length(env_id, episode)
        return self.get_observation(), step, bool(done and episode % 2 == 0), bool(done and episode % 2 == 1), {}

    def get_observation(self):
        return self.state


class CountingGoals(Counting):
    """The achieved goal is (env id, episode, step), which identifies the origin of a relabeled goal."""

    observation_space = spaces.Dict(
        observation=Counting.observation_space, achieved_goal=make_box(-1, 1e7, 3), desired_goal=make_box(-1, 1e7, 3)
    )

    def get_observation(self):
        return dict(observation=self.state, achieved_goal=self.state[:3], desired_goal=-np.ones(3))

    def compute_reward(self, achieved, desired, info):
        return np.where(desired[..., 0] < 0, achieved[..., 2], (achieved == desired).all(-1) - 1.0)


class Faulty(gymnasium.Env):
    """Ten-step episodes that terminate. `fault` occurs at step `at`, and then `every` so many steps.

    A process fault affects only the first instance to create the directory `marker`. The fault "state" leaves the
    observation NaN until the next reset.
    """

    action_space = make_box(-1, 1, 1)
    observation_space = make_box(-np.inf, np.inf, 2)

    def __init__(self, fault="", at=0, every=0, marker=""):
        self.fault, self.at, self.every, self.marker, self.total_steps = fault, at, every, marker, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_steps, self.has_diverged = 0, False
        if is_faulty := self.get_current_fault() == "reset":
            self.total_steps += 1
        return np.full(2, np.nan if is_faulty else 0, np.float32), {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.total_steps, self.episode_steps = self.total_steps + 1, self.episode_steps + 1
        fault, terminated = self.get_current_fault(), self.episode_steps == 10
        if fault in ("die", "hang", "stop") and self.claim_marker():
            if fault == "die":
                os._exit(3)
            time.sleep(600) if fault == "hang" else os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "raise":
            raise ZeroDivisionError("simulator failure")
        self.has_diverged |= fault == "state"
        is_infinite = fault == "observation" or (self.fault == "terminal" and terminated)
        value = np.nan if self.has_diverged else np.inf if is_infinite else self.episode_steps / 10
        reward = {"reward": np.nan, "huge": 3e38, "overflow": 1e300}.get(fault, -abs(float(action[0])))
        return np.full(2, value, np.float32), reward, terminated, False, {}

    def get_current_fault(self):
        offset = self.total_steps - self.at
        return self.fault if offset == 0 or (self.every and offset > 0 and offset % self.every == 0) else ""

    def claim_marker(self):
        try:
            os.mkdir(self.marker)
        except FileExistsError:
            return False
        return True


class Guess(gymnasium.Env):
    """One step, rewarded by minus the distance from the action to a target of ±0.7 that the observation encodes."""

    action_space = make_box(-1, 1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target_index = int(self.np_random.integers(2))
        return self.get_observation(), {}

    def step(self, action):
        error = abs(float(action[0]) - (0.7 if self.target_index else -0.7))
        return self.get_observation(), -error, True, False, {"is_success": error < 0.3}


class GuessFromImage(Guess):
    def __init__(self, size=24):
        self.size = size
        self.observation_space = spaces.Dict(
            pixels=spaces.Box(0, 255, (size, size, 3), np.uint8), noise=make_box(-1, 1, 2)
        )

    def get_observation(self):
        pixels = self.np_random.integers(0, 60, (self.size, self.size, 3), np.uint8)
        row, column = self.np_random.integers(0, self.size // 2 - 4, 2)
        column += self.target_index * self.size // 2
        pixels[row : row + 4, column : column + 4] = 255
        return dict(pixels=pixels, noise=self.np_random.uniform(-1, 1, 2).astype(np.float32))


class GuessFromNestedKey(Guess):
    observation_space = spaces.Dict(
        arm=spaces.Dict(mode=spaces.Discrete(2, start=3), joints=spaces.Box(-1, 1, (2, 2), np.float64)),
        action=make_box(-1, 1),
    )

    def get_observation(self):
        arm = dict(mode=3 + self.target_index, joints=self.np_random.uniform(-1, 1, (2, 2)))
        return dict(arm=arm, action=np.float32(self.np_random.uniform(-1, 1)))


class AnySpaces(gymnasium.Env):
    """Random observations from any space, in five-step episodes. Asserts that actions are in the action space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = make_box(-1, 1, 3) if observation_space is None else observation_space
        self.action_space = make_box(-1, 1, 2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        self.episode_steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.episode_steps += 1
        return self.observation_space.sample(), 1.0, False, self.episode_steps == 5, {}


for env_class in (Counting, CountingGoals, Faulty, GuessFromImage, GuessFromNestedKey):
    gymnasium.register(f"{env_class.__name__}-v0", env_class)
gymnasium.register("Unbounded-v0", lambda: AnySpaces(action_space=make_box(-np.inf, np.inf, 2)))
