"""1,024 pendulums as one batched TorchRL env. The env, the policy and the buffer are all on the learner's device."""

from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.envs import BatchSizeTransform, EnvBase, PendulumEnv, UnaryTransform

from tqc_torchrl import TQCConfig, make_trainer


def make_pendulums(count: int, device: str) -> EnvBase:
    env = PendulumEnv(device=device)

    def reset_independently(*_: object) -> TensorDictBase:
        return env.reset(env.gen_params(batch_size=[count], device=device))

    batched_env = env.append_transform(BatchSizeTransform(batch_size=[count], reset_func=reset_independently))
    # The raw angle is discontinuous at the bottom, which prevents learning.
    for name, function in (("sin", torch.sin), ("cos", torch.cos)):
        batched_env.append_transform(UnaryTransform(["th"], [name], fn=function))
    return batched_env


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = TQCConfig(
        preset="small",
        device=device,
        observation_keys=("sin", "cos", "thdot"),
        max_episode_steps=200,
        frames=1_024_000,
        eval_every=204_800,
        random_frames=10_240,
        updates_per_frame=1 / 64,  # 16 updates per step of the 1,024 envs.
    )
    make_trainer(config, env=partial(make_pendulums, 1024, device)).train()
