"""Each test runs on a CPU emulation of CUDA graphs, and also on a GPU if there is one."""

import copy
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from helpers import clone_tensors, make_loss, make_normalized_loss, make_random_batch, run_training
from recorded_graph import emulate_cuda_graphs
from tensor_replay import TensorReplay
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives import HardUpdate

from tqc_torchrl import (
    QuantileCritic,
    RewardScale,
    TQCLoss,
    TQCStepper,
    load_policy,
    make_actor,
    project_after_steps,
    resume_trainer,
)
from tqc_torchrl.learner import stepper as stepper_module
from tqc_torchrl.learner.capture import GraphCache
from tqc_torchrl.learner.optimizer import Adam

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
UPDATE_COUNT = 9  # With 2 updates per graph: enough for warm-up, capture and replay.
EAGER_MODES = ["emulated", pytest.param("cuda", marks=requires_gpu)]
only_eager = pytest.mark.parametrize("make_stepper", EAGER_MODES, indirect=True)


@pytest.fixture(params=[*EAGER_MODES, pytest.param("cuda compiled", marks=requires_gpu)])
def make_stepper(request, monkeypatch):
    device = torch.device("cpu" if request.param == "emulated" else "cuda")
    monkeypatch.setattr(stepper_module, "_UPDATES_PER_GRAPH", 2)
    if device.type == "cpu":
        emulate_cuda_graphs(monkeypatch)

    def create(graphed=True, optimizer=Adam, updater=None, lr=1e-2, normalized=False, plain_buffer=False, **settings):
        torch.manual_seed(0)
        loss = (make_normalized_loss(reward_scale=RewardScale()) if normalized else make_loss()).to(device)
        replay = TensorReplay(32, device)
        if plain_buffer:
            replay = ReplayBuffer(storage=LazyTensorStorage(1000, device=device))
            replay.extend(make_random_batch(32))
        # With a smaller eps, Adam amplifies the rounding errors in gradients that are almost zero.
        optimizer = optimizer(loss.parameters(), lr=lr, eps=1e-3)
        if normalized:
            project_after_steps(optimizer, loss.actor_network, loss.qvalue_network)
        settings = {"concurrent_streams": True} | settings
        settings |= {"compile": graphed and "compiled" in request.param, "cuda_graph": graphed, "tf32": False}
        stepper = TQCStepper(
            loss, optimizer, updater and updater(loss), replay_buffer=replay, batch_size=16, **settings
        )
        if graphed and device.type == "cpu":
            stepper._executor.graphs = GraphCache(device, [stepper.generator])
        return stepper

    gc.freeze()  # Each capture collects garbage, which would otherwise visit every imported module.
    yield create
    gc.unfreeze()


def get_graphs(stepper):
    return stepper._executor.graphs.graphs


def reload_optimizer(stepper):
    state = copy.deepcopy(stepper.state_dict())
    state["optimizer"]["state"][1]["exp_avg"].fill_(1.0)
    stepper.load_state_dict(state)


def replace_value_estimator_twice(stepper):
    """The second estimator often gets the id of the original one."""
    for gamma in (0.5, 0.1):
        stepper.loss.make_value_estimator(gamma=gamma)


def replace_parameter_storage(stepper):
    stepper.loss.log_alpha.data = stepper.loss.log_alpha.data - 2


TENSOR_CHANGES = {
    "nothing": lambda stepper: None,
    "learning rate": lambda stepper: stepper.optimizer.param_groups[0].update(lr=0.05),
    "scheduler": lambda stepper: torch.optim.lr_scheduler.ExponentialLR(stepper.optimizer, 0.1).step(),
    "betas": lambda stepper: stepper.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "optimizer state": reload_optimizer,
    "drop count": lambda stepper: setattr(stepper.loss, "top_quantiles_to_drop_per_net", 4),
    "buffer length": lambda stepper: stepper.replay.extend(make_random_batch(500)),
}
CHANGES = TENSOR_CHANGES | {
    "value estimator": replace_value_estimator_twice,
    "gamma": lambda stepper: setattr(stepper.loss.value_estimator, "gamma", torch.tensor(0.1, device=stepper.device)),
    "reduction": lambda stepper: setattr(stepper.loss, "reduction", "sum"),
    "huber threshold": lambda stepper: setattr(stepper.loss, "huber_threshold", 0.1),
    "target entropy": lambda stepper: setattr(stepper.loss, "target_entropy", 9.0),
    "tau": lambda stepper: setattr(stepper.target_updater, "tau", 0.5),
    "max_grad_norm": lambda stepper: setattr(stepper, "max_grad_norm", 0.01),
    "frozen parameter": lambda stepper: stepper.loss.log_alpha.requires_grad_(False),
    "parameter storage": replace_parameter_storage,
    "replay": lambda stepper: setattr(stepper, "replay_buffer", TensorReplay(50, stepper.device)),
}


def assert_graphed_equals_eager(make_stepper, change=CHANGES["nothing"], **settings):
    def train(graphed):
        stepper = make_stepper(graphed, **settings)
        stepper.update_from_replay(UPDATE_COUNT)
        assert not graphed or get_graphs(stepper)
        change(stepper)
        metrics = stepper.update_from_replay(UPDATE_COUNT)
        assert not graphed or get_graphs(stepper)
        steps = [state["step"] for state in stepper.optimizer.state.values()]
        return metrics.to_dict(), clone_tensors(stepper.loss), steps

    assert_close(train(True), train(False), atol=1e-4, rtol=1e-3)


def make_capturable_adam(parameters, **settings):
    return torch.optim.Adam(parameters, fused=True, capturable=True, **settings)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("change", CHANGES)
def test_graphed_equals_eager_after_a_change(make_stepper, change):
    assert_graphed_equals_eager(make_stepper, CHANGES[change])


@pytest.mark.filterwarnings("ignore:Detected call of")
@only_eager
def test_graphs_are_kept_when_only_tensor_contents_change(make_stepper):
    stepper = make_stepper(normalized=True)
    stepper.update_from_replay(UPDATE_COUNT)
    ((key, graph),) = get_graphs(stepper).items()
    for name, change in TENSOR_CHANGES.items():
        change(stepper)
        stepper.loss.observe(make_random_batch(8).to(stepper.device))
        stepper.update_from_replay(2)
        assert get_graphs(stepper).get(key) is graph, name


@pytest.mark.parametrize("change", ["learning rate", "betas", "optimizer state"])
@pytest.mark.parametrize("optimizer", [make_capturable_adam, torch.optim.Adam], ids=["capturable", "not capturable"])
def test_graphed_equals_eager_with_a_torch_optimizer(make_stepper, optimizer, change):
    assert_graphed_equals_eager(make_stepper, CHANGES[change], optimizer=optimizer)


@pytest.mark.parametrize("concurrent_streams", [False, True])
@pytest.mark.parametrize("plain_buffer", [False, True])
def test_graphed_equals_eager_with_a_policy_delay(make_stepper, plain_buffer, concurrent_streams):
    settings = {"plain_buffer": plain_buffer, "concurrent_streams": concurrent_streams}
    assert_graphed_equals_eager(make_stepper, policy_delay=2, critic_only_updates=3, **settings)


def test_graphed_equals_eager_with_norms_projection_and_a_changing_reward_scale(make_stepper):
    def observe(stepper):
        stepper.loss.observe(make_random_batch(50).to(stepper.device))

    assert_graphed_equals_eager(make_stepper, observe, normalized=True, policy_delay=2)


@pytest.mark.parametrize("make_stepper", ["emulated"], indirect=True)
def test_independent_kernels_are_captured_on_concurrent_streams(make_stepper):
    stepper = make_stepper()
    stepper.update_from_replay(6)  # The first cycle has diagnostics, so it is another graph.
    (captured,), depths = get_graphs(stepper).values(), {}
    for index, dependencies in captured.graph.dependencies.items():
        depths[index] = 1 + max((depths[dependency] for dependency in dependencies), default=0)
    assert max(depths.values()) < len(depths) / 2


def test_hard_update_keeps_counting(make_stepper):
    assert_graphed_equals_eager(make_stepper, updater=partial(HardUpdate, value_network_update_interval=5))


def test_noise_differs_between_replays_and_results_are_not_overwritten(make_stepper):
    stepper, batch = make_stepper(lr=0.0), make_random_batch(16)
    results = [(stepper.update(batch)["entropy"], batch["td_error"]) for _ in range(UPDATE_COUNT)]
    for column in zip(*results, strict=True):
        assert len(torch.stack(column).unique(dim=0)) == UPDATE_COUNT


def test_priority_weights_and_their_switch_take_effect_after_capture(make_stepper):
    stepper, batch = make_stepper(lr=0.0), make_random_batch(16, terminated=1)
    batch["next", "reward"][0] = 1e3
    batch["steps_to_next_obs"] = torch.full((16, 1), 3, dtype=torch.int16)
    for _ in range(4):
        assert stepper.update(batch.set("priority_weight", torch.ones(16)))["loss_qvalue"] > 20
    assert stepper.update(batch.set("priority_weight", (torch.arange(16) > 0).float()))["loss_qvalue"] < 5
    assert len(get_graphs(stepper)) == 1
    stepper.loss.use_prioritized_weights = False
    assert stepper.update(batch)["loss_qvalue"] > 20


@only_eager
def test_resuming_continues_the_random_stream_of_a_graph(make_stepper):
    first, second = make_stepper(), make_stepper(seed=5)
    first.update_from_replay(UPDATE_COUNT)
    second.update_from_replay(UPDATE_COUNT)
    second.loss.load_state_dict(first.loss.state_dict())
    second.load_state_dict(first.state_dict())
    for stepper in (first, second):
        stepper.update_from_replay(UPDATE_COUNT)
    assert_close(clone_tensors(second.loss), clone_tensors(first.loss), atol=0, rtol=0)


@only_eager
def test_an_unreachable_graph_is_not_destroyed_during_capture(make_stepper, caplog):
    def leak_graph():
        old_stepper = make_stepper()
        old_stepper.update_from_replay(UPDATE_COUNT)
        old_stepper.cycle = old_stepper
        return [old_stepper]

    def collect_garbage(*_):
        """Collects explicitly, then makes another graph unreachable for the automatic collector."""
        if stepper.updates == 4 and reachable:  # The first call after the warm-up is the capture.
            gc.collect()
            reachable.clear()
            if gc.isenabled():
                gc.collect()

    stepper, reachable, unreachable = make_stepper(), leak_graph(), leak_graph()
    stepper.loss.register_forward_pre_hook(collect_garbage)
    for _ in range(2):  # The first call also computes diagnostics, so the second is the warm-up of another graph.
        stepper.update_from_replay(2)
    del unreachable
    stepper.update_from_replay(2)
    assert get_graphs(stepper) and not reachable and not caplog.text and gc.isenabled()


@only_eager
def test_close_releases_the_graphs_and_the_stepper_stays_usable(make_stepper):
    stepper = make_stepper()
    stepper.update_from_replay(UPDATE_COUNT)
    references = [weakref.ref(captured.graph) for captured in get_graphs(stepper).values()]
    stepper.close()
    assert references and not any(reference() for reference in references)
    assert stepper.update_from_replay(UPDATE_COUNT)["loss_qvalue"].isfinite()


@only_eager
def test_python_state_that_the_update_changes_is_never_frozen(make_stepper):
    def count_call(loss, _):
        loss.call_count += 1

    stepper = make_stepper()
    stepper.loss.call_count = 0
    stepper.loss.register_forward_pre_hook(count_call)
    stepper.update_from_replay(UPDATE_COUNT)
    assert stepper.loss.call_count == UPDATE_COUNT


@requires_gpu
def test_cuda_calls_of_another_thread_do_not_abort_capture():
    stop = threading.Event()

    def use_device():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.wait(0.001):
                torch.ones(1, device="cuda").item()

    thread = threading.Thread(target=use_device)
    thread.start()
    try:
        stepper = TQCStepper(make_loss().cuda(), compile=False)
        assert all(stepper.update(make_random_batch(16))["loss_qvalue"].isfinite() for _ in range(UPDATE_COUNT))
        assert get_graphs(stepper)
    finally:
        stop.set()
        thread.join()


@requires_gpu
def test_wide_critics_train_compiled_with_a_fused_torch_optimizer():
    loss = TQCLoss(make_actor(4, 2), QuantileCritic(4, 2, num_critics=2, hidden_sizes=[512] * 3)).cuda()
    stepper = TQCStepper(loss, make_capturable_adam, replay_buffer=TensorReplay(device="cuda"))
    assert stepper.update_from_replay(64)["loss_qvalue"].isfinite() and stepper.is_compiled and get_graphs(stepper)


@requires_gpu
@pytest.mark.parametrize(
    "settings",
    [{}, dict(n_step=3, buffer_storage="memory"), dict(collector="process", collector_devices=("cuda", "cuda"))],
    ids=str,
)
def test_a_run_moves_between_gpu_and_cpu(settings):
    run_training(device="cuda", compile=not settings, schedule="cosine", **settings)
    for frames, device in ((400, "cpu"), (500, "cuda")):
        resume_trainer("run", frames=frames, device=device).train()
    assert load_policy("run").metadata["frames"] >= 500


@requires_gpu
@pytest.mark.slow
def test_ten_trainers_of_different_sizes_train_in_one_process(caplog):
    for index in range(10):
        sizes = dict(
            num_critics=1 + index % 4, critic_hidden=(40 + 56 * index,) * (1 + index % 2), batch_size=9 + index
        )
        stepper = run_training(device="cuda", compile=True, preset="small", out=f"run{index}", **sizes).stepper
        assert stepper.is_compiled and stepper.updates == 20
    assert "Cannot" not in caplog.text


@only_eager
def test_a_failed_capture_is_discarded_and_the_updates_run_without_a_graph(make_stepper, caplog):
    def read_on_host(loss, _):
        loss.log_alpha.item()

    def train(graphed):
        stepper = make_stepper(graphed)
        stepper.loss.register_forward_pre_hook(read_on_host)
        stepper.update_from_replay(UPDATE_COUNT)
        assert not graphed or not get_graphs(stepper)
        return clone_tensors(stepper.loss)

    assert_close(train(True), train(False))
    assert caplog.text.count("Cannot capture a CUDA graph") == 1
    assert_graphed_equals_eager(make_stepper)
