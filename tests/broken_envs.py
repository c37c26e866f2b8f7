"""A correct point-mass env, into which `fault` injects one defect."""

import gymnasium
import numpy as np
from toy_envs import make_box


class PointMass(gymnasium.Env):
    def __init__(self, fault=""):
        self.fault = fault
        self.action_space = make_box(-3, 3, 1) if fault == "clips" else make_box(-1, 1, 1)
        size = {"hides velocity": 2, "hides goal": 2, "observes the step": 4}.get(fault, 3)
        self.observation_space = make_box(-np.inf, np.inf, size)
        self.buffer, self.previous_reward = np.zeros(size, np.float32), 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = np.random.default_rng() if self.fault == "ignores seed" else self.np_random
        self.position, self.velocity, self.goal = rng.uniform(-1, 1, 3)
        self.wind = rng.uniform(-1, 1) if self.fault == "hides wind" else 0
        self.step_count, self.pending_force = 0, 0.0
        self.previous_reward = self.previous_reward if self.fault == "keeps state" else 0.0
        return self.get_observation(), {}

    def step(self, action):
        fault, previous_observation = self.fault, self.get_observation()
        if fault == "scales in place":
            action *= 0.5
        force = np.clip(action[0], -1, 1) + self.wind + (np.random.normal() if fault == "global noise" else 0)
        if fault == "delayed actuator":
            force, self.pending_force = self.pending_force, force
        self.velocity = 0.9 * self.velocity + 0.2 * force
        self.position += 0.2 * self.velocity
        self.step_count += 1
        reward = -abs(self.position - self.goal) - 0.1 * float(action[0]) ** 2
        if fault in ("late reward", "keeps state"):
            reward, self.previous_reward = self.previous_reward, reward
        if fault == "nan reward" and action[0] == 1:
            reward = np.nan
        if fault == "inf observation" and self.step_count == 37:
            self.velocity = np.inf
        done, terminates = self.step_count == 60, fault in ("terminates at limit", "observes the step")
        observation = previous_observation if fault == "late observation" else self.get_observation()
        return observation, reward, done and terminates, done and not terminates, {}

    def get_observation(self):
        features = dict(position=self.position, velocity=self.velocity, goal=self.goal)
        features.pop(self.fault.removeprefix("hides "), None)
        values = [*features.values(), *([self.step_count] if self.fault == "observes the step" else [])]
        self.buffer[:] = values
        return self.buffer if self.fault == "reuses memory" else self.buffer.copy()


class DoneIsTerminal(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


def collect_delayed_rewards(create_env):
    from tqc_torchrl import make_env

    batch = make_env(create_env).rollout(300, break_when_any_done=False)
    return [batch.set(("next", "reward"), batch["next", "reward"].roll(1, 0))]


gymnasium.register("PointMass-v0", PointMass)
