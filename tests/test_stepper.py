import copy
import io
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    TINY_FLAGS,
    clone_tensors,
    get_changed_parameters,
    make_loss,
    make_normalized_loss,
    make_random_batch,
    make_tiny_config,
    read_metrics,
    run_cli,
    run_training,
)
from recorded_graph import HOST_READS
from tensor_replay import TensorReplay
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    OfflineToOnlineReplayBuffer,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
)
from torchrl.trainers import ReplayBufferTrainer, Trainer

from tqc_torchrl import (
    PolyakUpdate,
    QuantileCritic,
    RewardScale,
    TQCLoss,
    TQCStepper,
    make_actor,
    make_env,
    make_trainer,
    project_after_steps,
)
from tqc_torchrl.errors import InputError
from tqc_torchrl.learner import compilation
from tqc_torchrl.learner.compilation import CompiledFunction
from tqc_torchrl.learner.optimizer import Adam
from tqc_torchrl.learner.update import run_update
from tqc_torchrl.private_api import list_tensors

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def make_buffer(row_count=64, **settings):
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000), **settings)
    buffer.extend(make_random_batch(row_count))
    return buffer


def make_stepper(optimizer=None, create_loss=make_loss, **settings):
    torch.manual_seed(0)
    loss, replay = create_loss(), TensorReplay()
    return TQCStepper(loss, optimizer, **({"replay_buffer": replay, "batch_size": 16, "compile": False} | settings))


def make_normalized_stepper(optimizer_type=Adam, **settings):
    # With a smaller eps, Adam amplifies the rounding errors in the gradients that batch norm cancels.
    optimizer = partial(optimizer_type, lr=0.01, eps=1e-3, weight_decay=0.1)
    create_loss = partial(make_normalized_loss, reward_scale=RewardScale())
    stepper = make_stepper(optimizer, create_loss, policy_delay=2, max_grad_norm=1.0, **settings)
    project_after_steps(stepper.optimizer, stepper.loss.actor_network, stepper.loss.qvalue_network)
    return stepper


def flatten_parameters(loss):
    return torch.cat([parameter.detach().flatten() for parameter in loss.parameters()])


class SubclassLoss(TQCLoss):
    """User code, which is compiled through Dynamo."""


def make_subclass_loss():
    return SubclassLoss(make_actor(4, 2, hidden_sizes=[8]), QuantileCritic(4, 2, num_critics=2, hidden_sizes=[8]))


@pytest.fixture
def traced_graphs(monkeypatch):
    """Replace Inductor by a backend that lists the graphs that it receives, and runs them eagerly."""
    graphs, compile = [], torch.compile

    def backend(graph, *_):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: compile(function, backend=backend, **rest))
    monkeypatch.setattr(compilation, "compile_graph", backend)
    return graphs


def test_tracing_undoes_writes_to_inputs_and_state():
    argument, state = torch.ones(3), torch.zeros(3)
    trace = compilation.trace_function(lambda tensor: state.add_(tensor.mul_(2)), [argument])
    assert argument.tolist() == [1] * 3 and state.tolist() == [0] * 3
    trace.module(argument, *trace.state)
    assert argument.tolist() == state.tolist() == [2] * 3


def test_compiled_update_equals_eager():
    def train(compile):
        stepper = make_normalized_stepper(compile=compile)
        stepper.policy_delay = 1
        metrics = stepper.update_from_replay(6)
        assert stepper.is_compiled == compile
        return metrics.to_dict(), clone_tensors(stepper.loss)

    assert_close(train(True), train(False), atol=1e-4, rtol=1e-3)


def test_traced_update_follows_changes_and_only_python_values_recompile(traced_graphs):
    def train(compile):
        stepper = make_normalized_stepper(compile=compile)
        metrics = [stepper.update_from_replay(2)]
        for drop in (2, 0, 3.5):
            stepper.loss.top_quantiles_to_drop_per_net = drop
            stepper.loss.make_value_estimator(gamma=1 / (2 + drop))
            stepper.set_learning_rate_scale(1 / (1 + drop))
            stepper.replay.extend(make_random_batch(10))
            stepper.update_normalizers(make_random_batch(10))
            metrics.append(stepper.update_from_replay(3))
        assert len(traced_graphs) == 2  # With and without the actor.
        stepper.target_updater.tau, stepper.loss.reduction = 0.5, "sum"
        metrics.append(stepper.update_from_replay(3))
        return torch.stack(metrics).to_dict(), clone_tensors(stepper.loss)

    traced = train(True)
    del traced_graphs[2:]
    assert_close(traced, train(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("create_loss", [make_loss, make_subclass_loss])
def test_the_whole_update_is_one_graph(traced_graphs, create_loss):
    stepper = make_stepper(create_loss=create_loss, compile=True, max_grad_norm=1.0)
    stepper.update_from_replay(3)
    (graph,) = traced_graphs
    assert all(name in graph.code for name in ("sqrt", "lerp"))


@pytest.mark.parametrize("settings", [{"auto_drop": True, "n_step": 3}, {"prioritized": True}], ids=str)
def test_a_training_run_traces_each_variant_of_the_update_once(traced_graphs, monkeypatch, settings):
    trace_function = Mock(wraps=compilation.trace_function)
    monkeypatch.setattr(compilation, "trace_function", trace_function)
    assert run_training(compile=True, eval_every=100, **settings).stepper.updates == 20
    assert trace_function.call_count == len(traced_graphs) == 2


def test_a_deep_copy_trains_its_own_tensors(traced_graphs):
    original = make_normalized_stepper(compile=True)
    original.update_from_replay(2)
    copied = copy.deepcopy(original)
    for stepper in (copied, original):
        stepper.update_from_replay(2)
    assert_close(clone_tensors(copied.loss), clone_tensors(original.loss), atol=0, rtol=0)


def test_python_state_that_user_code_reads_is_not_frozen(traced_graphs):
    stepper, offsets = make_stepper(compile=True), [0.0]
    stepper.loss.register_forward_hook(lambda _, __, output: output.set("entropy", output["entropy"] + offsets[0]))
    assert stepper.update_from_replay(1)["entropy"] < 100
    offsets[0] = 1e3
    assert stepper.update_from_replay(1)["entropy"] > 100


def test_mixed_precision_uses_bfloat16_products_and_stays_close_to_float32(traced_graphs):
    mixed, reference = make_normalized_stepper(compile=True, mixed_precision=True), make_normalized_stepper()
    assert_close(mixed.update_from_replay(4).to_dict(), reference.update_from_replay(4).to_dict(), atol=0.02, rtol=0.02)
    assert all("bfloat16" in graph.code for graph in traced_graphs) and len(traced_graphs) == 2
    assert [tensor.dtype for tensor in clone_tensors(mixed.loss)] == [t.dtype for t in clone_tensors(reference.loss)]


def test_fused_update_equals_the_update_with_a_torch_optimizer():
    fused, unfused = make_normalized_stepper(), make_normalized_stepper(torch.optim.AdamW)
    assert fused.create_plan().adam is not None and unfused.create_plan().adam is None
    assert_close(fused.update_from_replay(6).to_dict(), unfused.update_from_replay(6).to_dict())
    assert_close(clone_tensors(fused.loss), clone_tensors(unfused.loss))


@pytest.mark.parametrize("optimizer", [partial(torch.optim.Adam, fused=True), partial(torch.optim.SGD, fused=True)])
def test_gradient_strides_chosen_by_the_compiler_do_not_change_the_result(traced_graphs, monkeypatch, optimizer):
    def transpose_memory(gradient):
        return gradient.mT.contiguous().mT if gradient is not None and gradient.ndim > 1 else gradient

    def call_compiled(*arguments):
        result = call_traced(*arguments)
        return result._replace(gradients=list(map(transpose_memory, result.gradients)))

    steppers, call_traced = [make_stepper(optimizer, compile=True) for _ in range(2)], CompiledFunction.call_traced
    steppers[0].update_from_replay(3)
    monkeypatch.setattr(CompiledFunction, "call_traced", call_compiled)
    steppers[1].update_from_replay(3)
    assert_close(*(flatten_parameters(stepper.loss) for stepper in steppers), atol=0, rtol=0)


@pytest.mark.parametrize("create_loss", [make_loss, make_subclass_loss])
def test_batch_sizes_beyond_the_recompile_limit_train_eagerly(traced_graphs, monkeypatch, create_loss):
    monkeypatch.setattr(compilation, "_MAX_PROGRAM_COUNT", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        for graph_count, row_counts in enumerate([(2, 3, 4), (5,)], start=1):  # Each stepper has its own limit.
            stepper = TQCStepper(create_loss())
            assert all(stepper.update(make_random_batch(count))["loss_qvalue"] > 0 for count in row_counts)
            assert len(traced_graphs) == graph_count


def test_the_update_runs_eagerly_when_the_compiler_is_disabled():
    with torch._dynamo.config.patch(disable=True):  # What TORCH_COMPILE_DISABLE=1 sets.
        stepper = make_stepper(compile=True)
        assert stepper.update_from_replay(2)["loss_qvalue"] > 0 and not stepper.is_compiled


def test_a_compiler_error_falls_back_to_eager_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(compilation, "compile_graph", Mock(side_effect=OSError("no compiler\ndetails")))
    failed, eager = make_normalized_stepper(compile=True), make_normalized_stepper()
    assert_close(failed.update_from_replay(4).to_dict(), eager.update_from_replay(4).to_dict(), atol=0, rtol=0)
    assert not failed.is_compiled and caplog.text.count("Cannot compile (no compiler)") == 1


def test_updates_make_no_host_read():
    class RejectHostReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator not in HOST_READS
            return operator(*args, **(kwargs or {}))

    stepper = make_normalized_stepper()
    with RejectHostReads():
        stepper.set_learning_rate_scale(0.5)
        stepper.copy_to_host(list(stepper.update_from_replay(4).values()))


@pytest.mark.parametrize("train_actor", [False, True])
def test_the_update_creates_every_tensor_on_the_learners_device(train_actor):
    class RejectHostTensors(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            assert all(tensor.is_meta for tensor in list_tensors((args, result))), operator
            return result

    plan = make_normalized_stepper().create_plan()
    loss = make_normalized_loss(reward_scale=RewardScale()).to("meta")
    adam, metric_sums = Adam(loss.parameters()).get_state(), plan.metric_sums.to("meta")
    plan = plan._replace(loss=loss, parameters=adam.parameters, adam=adam, metric_sums=metric_sums, polyak=None)
    columns = dict(make_random_batch(16).to("meta").items(include_nested=True, leaves_only=True))
    with RejectHostTensors():
        run_update(plan, columns, torch.zeros(2, 16, 2, device="meta"), train_actor)


def test_targets_move_once_per_update():
    loss = make_loss()
    stepper = TQCStepper(loss, partial(Adam, lr=0.0), PolyakUpdate(loss, tau=0.5), compile=False)
    stepper.replay_buffer = make_buffer()
    key = ("module", "layers", "0", "bias")
    loss.qvalue_network_params[key].data.add_(8)
    stepper.update_from_replay(3)
    gap = loss.qvalue_network_params[key] - loss.target_qvalue_network_params[key]
    assert_close(gap, torch.ones_like(gap))


def test_policy_delay_skips_the_actor_and_its_optimizer_state():
    stepper, has_moved = make_stepper(policy_delay=2, critic_only_updates=2), []
    loss = stepper.loss
    for _ in range(6):
        actor, critic = clone_tensors(loss.actor_network), clone_tensors(loss.qvalue_network)
        assert all(value.isfinite() for value in stepper.update_from_replay(1).values())
        has_moved.append(any(get_changed_parameters(loss.actor_network, actor)))
        assert any(get_changed_parameters(loss.qvalue_network, critic))
    assert has_moved == [False, False, True, False, True, False]
    assert stepper.optimizer.state[loss.log_alpha]["step"] == 2


def test_additional_loss_terms_of_a_subclass_are_optimized_on_every_update():
    class PenalizedLoss(TQCLoss):
        def forward(self, tensordict):
            return super().forward(tensordict).set("loss_penalty", 1e4 * self.penalized.sum())

    loss = PenalizedLoss(make_actor(4, 2, hidden_sizes=[8]), QuantileCritic(4, 2, num_critics=2, hidden_sizes=[8]))
    loss.penalized = torch.nn.Parameter(torch.zeros(1))
    stepper = make_stepper(partial(torch.optim.SGD, lr=1e-4), lambda: loss, policy_delay=2)
    stepper.update_from_replay(4)
    assert_close(loss.penalized.data, torch.tensor([-4.0]))


def test_results_do_not_depend_on_how_updates_are_split_into_calls():
    together, apart, sampled = make_stepper(), make_stepper(), make_stepper()
    expected = together.update_from_replay(20).to_dict()
    assert_close(torch.stack([apart.update_from_replay(1) for _ in range(20)]).mean(0).to_dict(), expected)
    for _ in range(20):
        sampled.update(sampled.sample_batch())
    for stepper in (apart, sampled):
        assert torch.equal(flatten_parameters(stepper.loss), flatten_parameters(together.loss))


def test_state_dict_continues_exactly():
    first, second, file = make_stepper(policy_delay=2), make_stepper(policy_delay=2, seed=5), io.BytesIO()
    first.update_from_replay(3)
    second.update_from_replay(2)
    torch.save((first.loss.state_dict(), first.state_dict()), file)
    file.seek(0)
    loss_state, stepper_state = torch.load(file, weights_only=True)
    second.loss.load_state_dict(loss_state)
    second.load_state_dict(stepper_state)
    expected = first.update_from_replay(3).to_dict()
    assert_close(second.update_from_replay(3).to_dict(), expected, atol=0, rtol=0)
    assert not any(get_changed_parameters(second.loss, clone_tensors(first.loss)))


def test_state_from_another_device_does_not_repeat_the_random_numbers():
    stepper = make_stepper()
    first_batch = copy.deepcopy(stepper.sample_batch())
    stepper.update_from_replay(1)
    state = stepper.state_dict()
    state["generator"]["cuda"] = state["generator"].pop("cpu")[:16]
    stepper.load_state_dict(state)
    assert not torch.equal(stepper.sample_batch()["action"], first_batch["action"])


def test_learning_rate_scale_is_relative_to_each_groups_initial_rate():
    stepper = make_trainer(make_tiny_config(learning_rate=0.5, actor_learning_rate=0.25)).stepper
    for scale in (0.5, 0.125):
        stepper.set_learning_rate_scale(scale)
    assert {group["lr"] for group in stepper.optimizer.param_groups} == {0.5 / 8, 0.25 / 8}
    stepper.optimizer.param_groups[0]["lr"] = 3.0
    stepper.set_learning_rate_scale(0.125)
    assert stepper.optimizer.param_groups[0]["lr"] == 3.0


def test_step_hooks_on_the_default_optimizer_run():
    stepper, gradients = make_stepper(), []
    stepper.optimizer.register_step_pre_hook(lambda *_: gradients.append(stepper.loss.log_alpha.grad))
    stepper.update_from_replay(3)
    assert torch.stack(gradients).unique().numel() == 3


@pytest.mark.parametrize("buffer_batch_size", [None, 32])
@pytest.mark.parametrize("row_count", [5, 46, 99])
def test_short_samples_are_filled_to_the_batch_size(row_count, buffer_batch_size, monkeypatch):
    buffer = make_buffer(row_count, sampler=SamplerWithoutReplacement(), batch_size=buffer_batch_size)
    stepper, batch_sizes = make_stepper(replay_buffer=buffer, batch_size=32), []
    stepper.loss.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    stepper.update_from_replay(12)
    assert batch_sizes == [32] * 12 and stepper.updates == 12


def test_offline_to_online_buffer_is_sampled():
    buffer = OfflineToOnlineReplayBuffer(make_buffer(), online_capacity=100)
    buffer.extend(make_random_batch(10).set(("next", "reward"), torch.full((10, 1), 1e3)))
    assert make_stepper(replay_buffer=buffer).update_from_replay(2)["loss_qvalue"] > 100


@pytest.mark.parametrize("replay", [TensorReplay(0), ReplayBuffer(storage=LazyTensorStorage(8))])
def test_an_empty_buffer_is_rejected(replay):
    with pytest.raises(InputError, match="empty"):
        make_stepper(replay_buffer=replay).update_from_replay(1)


def make_stock_trainer(optimizer=None, replay_buffer=None, **settings):
    env = make_env("Pendulum-v1", seed=0)
    specs = env.observation_spec, env.action_spec
    actor = make_actor(*specs, hidden_sizes=[8])
    loss = TQCLoss(actor, QuantileCritic(*specs, num_critics=2, hidden_sizes=[8]))
    stepper = TQCStepper(loss, optimizer, replay_buffer=replay_buffer, batch_size=8, compile=False)
    collector = Collector(env, actor, frames_per_batch=20, total_frames=40)
    settings = {"total_frames": 40, "frame_skip": 1, "optim_steps_per_batch": 3, "progress_bar": False} | settings
    return Trainer(collector=collector, loss_module=loss, optimization_stepper=stepper, **settings), stepper


def test_stock_trainer_updates_priorities_and_targets_and_runs_post_loss_once_per_update():
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    (trainer, stepper), td_errors = make_stock_trainer(), []
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(100))
    ReplayBufferTrainer(buffer, batch_size=8).register(trainer)
    trainer.register_op("post_loss", lambda batch: td_errors.append(batch["td_error"]))
    targets = clone_tensors(stepper.loss.target_qvalue_network_params)
    trainer.train()
    assert stepper.updates == len(td_errors) == 6
    assert any(get_changed_parameters(stepper.loss.target_qvalue_network_params, targets))
    assert len(buffer.sample(200)["priority_weight"].unique()) > 5


def test_stock_trainer_hooks_apply_to_batches_that_the_stepper_samples():
    buffer, td_errors = ReplayBuffer(storage=LazyTensorStorage(100)), []
    trainer, _ = make_stock_trainer(replay_buffer=buffer)
    trainer.register_op("batch_process", lambda batch: buffer.extend(batch))
    trainer.register_op(
        "process_optim_batch", lambda batch: batch.set(("next", "reward"), batch["next", "reward"] + 1e3)
    )
    trainer.register_op("post_loss", lambda batch: td_errors.append(batch["td_error"]))
    trainer.train()
    assert torch.stack(td_errors).shape == (6, 8) and torch.stack(td_errors).min() > 500


@pytest.mark.parametrize("clip_grad_norm, norm_order", [(True, 2), (False, torch.inf)])
def test_stock_trainer_clip_norm_is_applied(clip_grad_norm, norm_order):
    settings = {"clip_norm": 0.01, "clip_grad_norm": clip_grad_norm, "optim_steps_per_batch": 1, "total_frames": 20}
    trainer, stepper = make_stock_trainer(partial(torch.optim.SGD, lr=1.0), **settings)
    initial = flatten_parameters(stepper.loss)
    trainer.train()
    assert (flatten_parameters(stepper.loss) - initial).norm(norm_order).item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("stage", ["process_loss", "optimizer"])
def test_stock_trainer_hooks_that_cannot_run_are_rejected(stage):
    trainer, _ = make_stock_trainer()
    trainer.register_op(stage, lambda *_: None)
    with pytest.raises(InputError, match=stage):
        trainer.train()


@pytest.mark.slow
def test_without_a_cpp_compiler_the_run_continues_after_one_warning(tmp_path):
    flags = [flag for flag in TINY_FLAGS if flag != "--no-compile"]
    variables = dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    result = run_cli("train", *flags, "--frames", 200, "--out", "run", **variables)
    assert result.returncode == 0, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if "No CUDA runtime" not in line]  # From torch's import.
    assert "C++ compiler" in line and "eagerly" in line
    assert result.stdout.count("Compiling the update") == 1
    assert read_metrics("run")[-1]["updates"] == "10"
