"""The components in a hand-written TorchRL loop. It learns Pendulum-v1 in a minute or two on a CPU."""

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tqc_torchrl import PolyakUpdate, QuantileCritic, TQCLoss, make_actor, make_env


def main(frames: int = 10_000) -> float:
    torch.manual_seed(0)
    env = make_env("Pendulum-v1", seed=0)
    specs = env.observation_spec, env.action_spec
    actor = make_actor(*specs)
    critic = QuantileCritic(*specs, num_critics=2, hidden_sizes=(256, 256))

    loss = TQCLoss(actor, critic, top_quantiles_to_drop_per_net=2)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
    target_updater = PolyakUpdate(loss)
    buffer = ReplayBuffer(storage=LazyTensorStorage(frames), batch_size=256)
    sizes = {"frames_per_batch": 200, "total_frames": frames, "init_random_frames": 1_000}
    collector = Collector(env, actor, auto_register_policy_transforms=False, **sizes)

    for episode in collector:  # Each batch is one 200-step episode.
        buffer.extend(episode)
        for _ in range(len(episode)):  # TQCStepper is the compiled equivalent of this loop.
            losses = loss(buffer.sample())
            optimizer.zero_grad()
            (losses["loss_qvalue"] + losses["loss_actor"] + losses["loss_alpha"]).backward()
            optimizer.step()
            target_updater.step()
        collector.update_policy_weights_()
        print(f"{len(buffer):6} frames, return {episode['next', 'reward'].sum():7.1f}")
    collector.shutdown()
    return buffer[-2_000:]["next", "reward"].mean().item() * 200


if __name__ == "__main__":
    print(f"Mean return of the last ten episodes: {main():.1f}")
