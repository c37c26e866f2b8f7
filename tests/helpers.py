import csv
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from tqc_torchrl import PolyakUpdate, QuantileCritic, TQCConfig, TQCLoss, make_actor, make_trainer

ROOT = Path(__file__).parent.parent
OBSERVATION_SIZE, ACTION_SIZE = 4, 2
WALL_CLOCK_NAMES = {"seconds", "frames_per_second"}
TINY = dict(
    env="Pendulum-v1",
    preset="fast",
    frames=300,
    random_frames=100,
    critic_hidden=(16,),
    actor_hidden=(16,),
    num_quantiles=7,
    batch_size=16,
    updates_per_frame=0.1,
    eval_episodes=1,
    compile=False,
    device="cpu",
    quiet=True,
    out="run",
)
TINY_FLAGS = shlex.split(
    "--env Pendulum-v1 --preset fast --random-frames 100 --critic-hidden 16 --actor-hidden 16 --batch-size 16 "
    "--updates-per-frame 0.1 --eval-episodes 1 --no-compile --device cpu --threads 1"
)


def make_tiny_config(**settings):
    return TQCConfig(**(TINY | settings))


def run_training(components=None, **settings):
    trainer = make_trainer(make_tiny_config(**settings), **(components or {}))
    trainer.train()
    return trainer


def read_metrics(run, drop=WALL_CLOCK_NAMES):
    with open(Path(run, "metrics.csv")) as file:
        return [{name: cell for name, cell in row.items() if name not in drop} for row in csv.DictReader(file)]


def get_subprocess_environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))  # "" means the cwd.
    return os.environ | {"PYTHONPATH": path} | variables


def run_cli(*arguments, **variables):
    command = [sys.executable, "-m", "tqc_torchrl", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=get_subprocess_environment(**variables), timeout=500
    )


def make_random_batch(*shape, terminated=0.3):
    is_terminal = torch.rand(*shape, 1) < terminated
    next_step = dict(
        observation=torch.randn(*shape, OBSERVATION_SIZE),
        reward=torch.randn(*shape, 1),
        terminated=is_terminal,
        done=is_terminal | (torch.rand(*shape, 1) < 0.3),
    )
    action = torch.rand(*shape, ACTION_SIZE) * 2 - 1
    return TensorDict(
        observation=torch.randn(*shape, OBSERVATION_SIZE), action=action, next=next_step, batch_size=shape
    )


def make_loss(box=ACTION_SIZE, **settings):
    critic = QuantileCritic(OBSERVATION_SIZE, box, num_critics=2, num_quantiles=5, hidden_sizes=[16])
    return attach_updater(TQCLoss(make_actor(OBSERVATION_SIZE, box, hidden_sizes=[16]), critic, **settings))


def make_normalized_loss(norm="batch", **settings):
    critic = QuantileCritic(
        OBSERVATION_SIZE, ACTION_SIZE, num_critics=2, num_quantiles=5, hidden_sizes=[8, 8], norm=norm
    )
    for parameter in critic.module.norms.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return TQCLoss(make_actor(OBSERVATION_SIZE, ACTION_SIZE, hidden_sizes=[8], norm="layer"), critic, **settings)


def attach_updater(loss):
    loss.updater = PolyakUpdate(loss) if loss.delay_qvalue else None
    return loss


def make_stock_actor(trunk=None, low=-1.0, high=1.0, observation="observation", action="action"):
    network = nn.Sequential(
        trunk or nn.Identity(), nn.Linear(OBSERVATION_SIZE, 2 * ACTION_SIZE), NormalParamExtractor()
    )
    return ProbabilisticActor(
        TensorDictModule(network, [observation], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        out_keys=[action],
        spec=Bounded(low, high, (ACTION_SIZE,)),
        distribution_class=TanhNormal,
        distribution_kwargs=dict(low=low, high=high),
    )


class Critic(nn.Module):
    def __init__(self, head, trunk=None):
        super().__init__()
        self.trunk, self.head = trunk or nn.Identity(), head

    def forward(self, observation, action):
        return self.head(torch.cat([self.trunk(observation), action], -1))


def make_stock_critic(atoms=5, head=None, trunk=None, in_keys=("observation", "action")):
    head = head or MLP(OBSERVATION_SIZE + ACTION_SIZE, atoms, num_cells=[16])
    return ValueOperator(Critic(head, trunk), in_keys=list(in_keys), out_keys=["state_action_value"])


def sum_losses(output):
    return output["loss_actor"] + output["loss_qvalue"] + output["loss_alpha"]


def clone_tensors(module):
    return [tensor.detach().clone() for tensor in (*module.parameters(), *module.buffers())]


def get_changed_parameters(module, before):
    return [not torch.equal(old, new) for old, new in zip(before, clone_tensors(module), strict=True)]


def assert_identical(left, right, path="state"):
    """Assert bitwise equality through nested containers, ignoring wall-clock entries."""
    if isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left.keys() - WALL_CLOCK_NAMES:
            assert_identical(left[key], right[key], f"{path}/{key}")
    elif isinstance(left, list | tuple):
        for index, (left_item, right_item) in enumerate(zip(left, right, strict=True)):
            assert_identical(left_item, right_item, f"{path}/{index}")
    elif isinstance(left, torch.Tensor):
        assert torch.equal(left, right), path
    else:
        assert left == right, path
