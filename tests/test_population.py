"""Batched agents: each one's update equals a single agent's, whatever the others do."""

import threading
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from multiprocessing.connection import wait

import pytest
import torch
from helpers import assert_identical, make_tiny_config, read_metrics
from tensordict import TensorDict

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.config.sections import LearnerConfig, NetworkConfig
from tqc_torchrl.errors import TrainingError
from tqc_torchrl.learner.byte_layout import ByteLayout
from tqc_torchrl.learner.population import Population, collect_update_state
from tqc_torchrl.rollouts import NOISE_KEYS
from tqc_torchrl.training import sweep_planning
from tqc_torchrl.training.sweep import resume_sweep, train_sweep
from tqc_torchrl.training.sweep_planning import PER_AGENT_SETTINGS, Member, plan_jobs

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
# Every setting that may differ within a batch, except those that never reach the update.
AGENT_SETTINGS = [
    dict(seed=0, max_grad_norm=0.01),
    dict(seed=1, max_grad_norm=10.0, learning_rate=3e-3, actor_learning_rate=1e-4, weight_decay=0.1, gamma=0.5),
    dict(seed=2, max_grad_norm=0.1, target_rate=0.5, drop_per_critic=1.5, huber_threshold=0.3, initial_alpha=0.2),
]
AGENT_SETTINGS[1] |= dict(target_entropy=2.0)
AGENT_SETTINGS[2] |= dict(entropy_per_dimension=-3.0)
FLAGS = (True, False, True, False)


def create_stepper(**settings):
    """Return a stepper whose normalizers and replay have seen 100 frames."""
    trainer = make_trainer(make_tiny_config(**dict(policy_delay=2, frames_per_batch=100, tf32=False) | settings))
    rollout = next(iter(trainer.rollout_source))
    trainer.learner.update_normalizers(rollout)
    trainer.replay.add_rollout(rollout)
    return raise_adam_epsilon(trainer.learner)


def raise_adam_epsilon(stepper):
    """A bias before batch norm has a gradient of pure rounding error, which Adam would scale up to a full step."""
    for group in stepper.optimizer.param_groups:
        group["eps"] = 1e-4
    return stepper


def sample_batches(stepper):
    loss, rows = stepper.loss, stepper.replay.sample_batch(len(FLAGS) * stepper.batch_size, stepper.generator)
    batches = rows.select(*loss.in_keys, *loss.optional_keys, strict=False).reshape(len(FLAGS), -1)
    for key in NOISE_KEYS:
        batches.set(key, torch.randn_like(batches["action"]))
    return batches


def create_population(steppers, batches, compile=False, **template_settings):
    """Return a population with the state of `steppers`, and their packed `batches`."""
    columns = [dict(batch.items(include_nested=True, leaves_only=True)) for batch in batches]
    layout = ByteLayout.from_tensors(columns[0], batch_ndim=1)
    population = Population(create_stepper(**template_settings), len(steppers), layout, compile=compile)
    packed = torch.zeros(len(steppers), len(FLAGS), layout.size, dtype=torch.uint8, device=population.device)
    for index, stepper in enumerate(steppers):
        layout.pack(columns[index], packed[index])
        for name, tensor in collect_update_state(stepper)[1].items():
            population.state[name][index] = tensor.detach()
    return population, packed


def get_agent_state(population, index):
    return {name: population.state[name][index].clone() for name in population.written_names if name != "metric_sums"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(preset="small", n_step=3, prioritized=True, activation="gelu"),
        dict(env="GuessFromImage-v0", critic_norm="layer"),
        dict(env="GuessFromNestedKey-v0", fixed_alpha=True),
        pytest.param(dict(compile=True), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_agent_update_equals_single_agent_update(capfd, device, settings):
    settings = settings | dict(device=device)
    compile = settings.pop("compile", False)
    steppers = [create_stepper(**settings, **agent_settings) for agent_settings in AGENT_SETTINGS]
    batches = [sample_batches(stepper) for stepper in steppers]
    population, packed = create_population(steppers, batches, compile, **settings, seed=9, max_grad_norm=1.0)
    td_errors = population.update(packed, FLAGS)
    assert "batching rule" not in capfd.readouterr().err
    for index, stepper in enumerate(steppers):
        for batch, td_error in zip(batches[index].unbind(0), td_errors[index], strict=True):
            stepper.update(batch)
            torch.testing.assert_close(td_error, batch["td_error"], rtol=2e-3, atol=1e-4)
        expected = collect_update_state(stepper)[1]
        actual = {name: population.state[name][index] for name in expected if name != "metric_sums"}
        torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=2e-3, atol=2e-5)


def test_equality_test_covers_every_per_agent_setting():
    assert {field.name for section in (NetworkConfig, LearnerConfig) for field in fields(section)} >= PER_AGENT_SETTINGS
    untested = PER_AGENT_SETTINGS - {name for settings in AGENT_SETTINGS for name in settings}
    assert untested == {"schedule", "schedule_frames", "random_frames", "init_policy", "target_bias", "drop_rate"}


@pytest.mark.parametrize("device", DEVICES)
def test_nan_or_frozen_agent_leaves_others_bit_identical(device):
    settings = dict(preset="small", device=device)
    steppers = [create_stepper(seed=seed, **settings) for seed in range(3)]
    population, packed = create_population(steppers, list(map(sample_batches, steppers)), **settings)
    initial = {name: tensor.clone() for name, tensor in population.state.items()}
    initial_of_frozen = get_agent_state(population, 2)
    population.update(packed, FLAGS)
    expected = get_agent_state(population, 0)
    for name, tensor in population.state.items():
        tensor.copy_(initial[name])
        if tensor.is_floating_point():
            tensor[1] = torch.nan
    td_errors = population.update(packed, FLAGS, frozen_indices=[2])
    assert td_errors[1].isnan().all()
    assert_identical(get_agent_state(population, 0), expected)
    assert_identical(get_agent_state(population, 2), initial_of_frozen)


@contextmanager
def serve_in_thread(config, size):
    """Yield each agent's `wrap_learner`, for a server in this process."""
    members = [Member(str(index), config, make_trainer, is_new=True) for index in range(size)]
    server, is_done = plan_jobs(members, batch_agents=True)[0][0].create_server(), threading.Event()

    def serve():
        try:
            while not is_done.is_set():
                server.serve(wait(list(server.connections), 0.002))
        finally:
            server.close()

    with ExitStack() as stack:
        wrappers = [stack.enter_context(server.connect_client(index)) for index in range(size)]
        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(is_done.set)
        yield wrappers


@pytest.mark.parametrize(
    "settings",
    [dict(), dict(prioritized=True, auto_drop=True, preset="small")],
    ids=str,
)
def test_client_equals_stepper_given_same_samples(monkeypatch, settings):
    monkeypatch.setattr("tqc_torchrl.learner.population_server._MAX_UPDATES_PER_REQUEST", 3)
    config = make_tiny_config(**settings)
    with serve_in_thread(config, 2) as wrappers:
        trainer, reference = (
            make_trainer(config, wrap_learner=lambda stepper: wrappers[1](raise_adam_epsilon(stepper))),
            raise_adam_epsilon(make_trainer(config).learner),
        )
        client, rollouts, samples = trainer.learner, iter(trainer.rollout_source), []
        sample = client._sample_batches
        client._sample_batches = lambda *arguments: samples.append(sample(*arguments)) or samples[-1]
        transfers, expected_transfers = [], []
        for scale in (1.0, 0.5, 0.1):
            rollout = next(rollouts)
            for learner in (client, reference):
                learner.update_normalizers(rollout)
                learner.set_learning_rate_scale(scale)
            trainer.replay.add_rollout(rollout)
            metrics = client.update_from_replay(5)
            transfers.append(client.copy_to_host([metrics["loss_qvalue"], *client.get_actor_weights().values()]))
            batches = torch.cat([TensorDict(columns).auto_batch_size_(2) for columns, _ in samples[-2:]]).unbind(0)
            mean_loss = torch.stack([reference.update(batch)["loss_qvalue"] for batch in batches]).mean()
            expected_transfers.append(reference.copy_to_host([mean_loss, *reference.get_actor_weights().values()])())
        tolerance = dict(rtol=2e-3, atol=1e-4)
        torch.testing.assert_close([transfer() for transfer in transfers], expected_transfers, **tolerance)
        optimizer_states = [learner.state_dict()["optimizer"]["state"] for learner in (client, reference)]
        torch.testing.assert_close(*optimizer_states, **tolerance)
        torch.testing.assert_close(*(collect_tensors(learner.loss) for learner in (client, reference)), **tolerance)


def collect_tensors(module):
    return [*module.parameters(), *module.buffers()]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_batched_runs_are_independent_ordinary_and_resumable(device):
    config = make_tiny_config(frames=1_300, schedule="constant", device=device, out="group")
    with pytest.raises(TrainingError, match=r"1 of the 3 runs in group failed: learning_rate=1e\+30,seed-0\."):
        train_sweep(config, sweep={"learning_rate": [1e-3, 1e30, 3e-3]}, batch_agents=True)
    assert resume_trainer("group/learning_rate=1e+30,seed-0").collected_frames < 600

    config = make_tiny_config(frames=350, schedule="constant", device=device, out="resumed")
    assert train_sweep(config, sweep={"learning_rate": [1e-3, 1e-4, 3e-3]}, batch_agents=True)
    assert resume_sweep("resumed", frames=1_300, batch_agents=True)
    for name in ("learning_rate=0.001,seed-0", "learning_rate=0.003,seed-0"):
        last_row = read_metrics(f"group/{name}")[-1]
        assert last_row["updates"] == "120" and float(last_row["drop_per_critic"]) > 0  # d was tuned once.
        states = [resume_trainer(f"{group}/{name}").loss_module.state_dict() for group in ("group", "resumed")]
        assert_identical(*states)
    assert resume_trainer("group/learning_rate=0.001,seed-0", frames=1_400).train()["updates"] == 130
    assert load_policy("resumed/learning_rate=0.0001,seed-0").metadata["frames"] == 1_300


def get_job_sizes(configs, batch_agents):
    members = [Member(str(index), config, make_trainer, is_new=True) for index, config in enumerate(configs)]
    return [len(job.agents) for job in plan_jobs(members, batch_agents)[0]]


def test_agents_are_batched_by_shape():
    variants = [
        dict(),
        dict(gamma=0.5, env_kwargs={"g": 3}),
        dict(batch_size=8),
        dict(batch_size=8, seed=1),
        dict(n_step=2),
    ]
    configs = [make_tiny_config(**settings) for settings in variants]
    assert get_job_sizes(configs, batch_agents=True) == [2, 2, 1]
    assert get_job_sizes(configs, batch_agents=False) == [1] * 5


def test_batch_that_exceeds_memory_is_split(monkeypatch):
    monkeypatch.setattr(sweep_planning, "get_available_memory", lambda _: 550 << 20)
    sizes = get_job_sizes([make_tiny_config(seed=seed) for seed in range(9)], batch_agents=True)
    assert sizes == [3, 3, 3]
