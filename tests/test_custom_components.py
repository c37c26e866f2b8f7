"""The user's own networks, loss, optimizer, collector, hooks and callbacks in `make_trainer`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import assert_identical, make_tiny_config, read_metrics, run_training
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from tqc_torchrl import TQCLoss, load_policy, make_env, make_trainer, resume_trainer
from tqc_torchrl.config.toml_file import read_config
from tqc_torchrl.errors import InputError, TrainingError


def make_custom_actor():
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs=dict(low=-2.0, high=2.0),
    )


def make_custom_critic():
    return ValueOperator(MLP(out_features=7, num_cells=[8]), in_keys=["observation", "action"])


def test_every_component_can_be_custom():
    def make_components():
        return dict(
            env=lambda: gymnasium.make("Pendulum-v1"),
            actor=make_custom_actor(),
            critic=make_custom_critic(),
            collector=lambda policy: Collector(make_env("Pendulum-v1"), policy, frames_per_batch=50),
            replay_buffer=TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=8),
        )

    first = make_components()
    initial_weight = first["actor"][0].module[0].weight.clone()
    assert run_training(first, average_policy=False).stepper.updates == 20 and len(first["replay_buffer"]) == 300
    assert not torch.equal(first["actor"][0].module[0].weight, initial_weight)

    with pytest.raises(InputError, match=r"actor=\.\.\."):
        load_policy("run")
    loaded = make_custom_actor()
    assert load_policy("run", actor=loaded).act(np.zeros((4, 3))).shape == (4, 1)
    assert_identical(loaded.state_dict(), first["actor"].state_dict())
    with pytest.raises(InputError, match=r"actor=\.\.\., collector=\.\.\., critic=\.\.\., env=\.\.\., replay_buffer="):
        resume_trainer("run", frames=400)
    second = make_components()
    resume_trainer("run", frames=400, **second).train()
    assert len(second["replay_buffer"]) == 400


@pytest.mark.parametrize("names", [["actor"], ["critic"], ["actor", "critic"]], ids=str)
def test_saved_config_describes_and_reproduces_a_run_with_custom_networks(names, caplog):
    def make_components():
        torch.manual_seed(0)
        return {name: {"actor": make_custom_actor, "critic": make_custom_critic}[name]() for name in names}

    run_training(make_components())
    saved = read_config("run/config.toml")
    assert [getattr(saved, f"{name}_norm") for name in names] == ["none"] * len(names)
    assert saved.normalize_observations == (len(names) == 1)
    make_trainer(replace(saved, out="repeated"), **make_components()).train()
    assert read_metrics("repeated") == read_metrics("run") and "does not apply" not in caplog.text


def test_env_given_on_resume_is_recorded():
    run_training(frames=150)
    resume_trainer("run", frames=200, env="gymnasium:Pendulum-v1").train()
    assert read_config("run/config.toml").env == "gymnasium:Pendulum-v1"
    resume_trainer("run", frames=250, env=lambda: gymnasium.make("Pendulum-v1", g=1.0)).train()
    assert json.loads(Path("run/run.json").read_text())["custom_components"] == ["env"]


def test_collector_instance_that_ends_early():
    actor = make_custom_actor()
    collector = Collector(make_env("Pendulum-v1"), actor, frames_per_batch=50, total_frames=200)
    with pytest.raises(InputError, match="actor="):
        make_trainer(make_tiny_config(), collector=collector)
    assert run_training(dict(actor=actor, collector=collector)).stepper.updates == 10
    assert read_metrics("run")[-1]["eval_return"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(dict(total_frames=100), "ended after 100 frames"), (dict(init_random_frames=900), "is 900")],
)
def test_run_without_any_scheduled_update_fails_with_the_cause(settings, cause):
    def make_collector(policy):
        return Collector(make_env("Pendulum-v1"), policy, frames_per_batch=50, **settings)

    with pytest.raises(TrainingError, match=f"None of the 20 scheduled updates was made.*{cause}"):
        run_training(dict(collector=make_collector))


def test_custom_loss_and_optimizer_train_and_resume():
    class FrozenActorLoss(TQCLoss):
        def actor_loss(self, tensordict):
            loss, details = super().actor_loss(tensordict)
            return 0 * loss, details

    components = dict(loss=FrozenActorLoss, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5))
    trainer = make_trainer(make_tiny_config(preset="small"), **components)
    actor_bias = trainer.loss_module.actor_network.layers[0].bias
    initial_bias = actor_bias.clone()
    trainer.train()
    assert torch.equal(actor_bias, initial_bias) and type(trainer.stepper.optimizer) is torch.optim.SGD
    with pytest.raises(InputError, match=r"loss=\.\.\., optimizer=\.\.\."):
        resume_trainer("run", frames=400)
    resumed = resume_trainer("run", frames=400, **components)
    resumed.train()
    uninterrupted = run_training(components, preset="small", frames=400, out="uninterrupted")
    assert_identical(resumed.loss_module.state_dict(), uninterrupted.loss_module.state_dict())


def test_callbacks_receive_events_and_can_stop_the_run():
    events = []

    class Recorder:
        def on_train_start(self, trainer):
            events.append("start")

        def on_evaluation(self, trainer, metrics):
            assert list(metrics) == list(read_metrics("run", drop=())[0])
            assert metrics["eval_return"] == float(read_metrics("run")[-1]["eval_return"])
            events.append(metrics["frames"])

        def on_checkpoint(self, trainer, path):
            events.append(path.is_file() and path.name)

        def on_train_end(self, trainer):
            events.append("end")

    class Pruner:
        def on_evaluation(self, trainer, metrics):
            if metrics["frames"] == 200:
                trainer.request_stop()

    final = make_trainer(make_tiny_config(eval_every=100), callbacks=[Recorder(), Pruner()]).train()
    assert events == ["start", 100, 200, "000000000200.pt", "end"]
    assert (final["frames"], final["updates"]) == (200, 10) and math.isnan(final["eval_success"])
    assert final["eval_return"] == float(read_metrics("run")[-1]["eval_return"])
    assert resume_trainer("run").train()["frames"] == 300


@pytest.mark.parametrize(
    "components", [dict(callbacks=[print]), dict(callbacks=object()), dict(optimizer=3), dict(optimiser=print)]
)
def test_invalid_components_are_refused(components):
    with pytest.raises(InputError, match=r"callback|optimizer"):
        make_trainer(make_tiny_config(), **components)


def test_batch_process_result_reaches_replay():
    trainer = make_trainer(make_tiny_config())
    trainer.register_op("batch_process", lambda batch: batch.copy().set(("next", "reward"), batch["action"] + 9))
    trainer.train()
    transitions = trainer.replay_buffer[:]
    assert torch.equal(transitions["next", "reward"], transitions["action"] + 9)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_hook_stage_is_called_or_refused():
    trainer, calls = make_trainer(make_tiny_config(prioritized=True, preset="small")), []
    per_update = ["process_optim_batch", "post_loss", "post_optim", "post_optim_log"]
    per_rollout = ["batch_process", "pre_steps_log", "pre_optim_steps", "pre_epoch_log", "pre_epoch", "post_epoch_log"]
    per_rollout += ["post_epoch", "post_steps", "post_steps_log"]
    expected = dict.fromkeys(per_update, 20) | dict.fromkeys(per_rollout, 6)
    expected |= dict(setup=1, shutdown=1, post_optim_complete_log=4)
    for stage in expected:
        trainer.register_op(stage, lambda *_, stage=stage: calls.append(stage))
    trainer.register_op("process_optim_batch", lambda batch: batch.set(("next", "reward"), batch["action"] + 1e4))
    for stage in ("process_loss", "optimizer"):
        with pytest.raises(InputError, match="make_trainer"):
            trainer.register_op(stage, print)
    assert trainer.train()["loss_qvalue"] > 1e3
    assert {stage: calls.count(stage) for stage in expected} == expected


def test_optuna_recipe_prunes_trials(monkeypatch):
    from recipes import optuna_search

    tiny = dict(critic_hidden=(8,), actor_hidden=(8,), batch_size=8, updates_per_frame=0.1, max_episode_steps=10)
    monkeypatch.setattr(optuna_search, "TQCConfig", lambda **settings: make_tiny_config(**tiny, **settings))
    study = optuna_search.search_hyperparameters(frames=250, trials=7)
    pruned = [trial for trial in study.trials if trial.state.name == "PRUNED"]
    assert pruned and all(resume_trainer(f"runs/optuna/trial-{t.number}").collected_frames < 250 for t in pruned)
