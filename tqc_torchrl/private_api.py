"""Every use of a private name of torch, TorchRL or Gymnasium. Check these first after an upgrade.

The only exceptions are the protected members that our classes inherit.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import gymnasium
import torch
from gymnasium.wrappers import TimeLimit
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed as BackendCompilerFailed
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
assert_on_device = torch._assert_async
TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"  # Of Gymnasium's `TimeLimit`.
_TRITON_PATCH_LOCK = threading.Lock()


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in nested containers."""
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def swap_named_tensors(module: Any, tensors: Mapping[str, Tensor], undo_log: list[Any]) -> None:
    """Replace parameters and buffers by dotted name. Appends each ``(registry, key, previous)`` to `undo_log`."""
    owners = {"": module}
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        if path not in owners:
            owners[path] = module
            for child_name in path.split("."):
                owners[path] = None if owners[path] is None else owners[path]._modules.get(child_name)
        if owners[path] is None:  # Inside a TensorDictParams, which does not read its registries.
            continue
        registry = owners[path]._parameters if key in owners[path]._parameters else owners[path]._buffers
        undo_log.append((registry, key, registry[key]))
        registry[key] = tensor


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in nested containers, in the order in which `map_tensors` visits them."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def get_written_tensors(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments that the ATen `operator` modifies."""
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return list_tensors(values)


def compile_graph(module: Any, examples: list[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile an FX graph of ATen operators with Inductor, through its disk cache and without Dynamo."""
    settings = {"config_patches": dict(options)}
    return torch._inductor.standalone_compile(module, examples, dynamic_shapes="from_example_inputs", options=settings)


@contextmanager
def intercept_triton_launches(launch: Callable[[Callable[[], Any], list[Tensor], list[Tensor]], Any]) -> Iterator[None]:
    """Pass this thread's Inductor kernels to `launch(run_kernel, accessed, written)`. They bypass the dispatcher."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def run_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original(kernel, *args, **kwargs)
        arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
        read_names = {name for name in arguments if name.startswith("in_ptr")} - set(kernel.mutated_arg_names)
        written = list_tensors([value for name, value in arguments.items() if name not in read_names])
        return launch(
            lambda: original(kernel, *args, **kwargs | {"stream": torch.cuda.current_stream().cuda_stream}),
            list_tensors(args),
            written,
        )

    with _TRITON_PATCH_LOCK:
        original, thread_id = CachingAutotuner.run, threading.get_ident()
        CachingAutotuner.run = run_kernel  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            CachingAutotuner.run = original  # type: ignore[method-assign]


def get_tensor_version(tensor: Tensor) -> int:
    """Return the counter that every in-place operation on `tensor` increments."""
    return tensor._version


def get_module_registries(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the live dicts that hold a module's own submodules, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def is_compiler_disabled() -> bool:
    return torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def enable_autograd_tracing(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Let Dynamo trace `torch.autograd.grad` into the compiled graph."""
    return torch._dynamo.config.patch(trace_autograd_ops=True)(compiled)


def has_hooks(trainer: Any, stage: str) -> bool:
    """Return whether `register_op` was called for `stage`."""
    return bool(getattr(trainer, f"_{stage}_ops"))


def run_batch_hooks(trainer: Any, stage: Literal["process_optim_batch", "post_loss"], batch: Any) -> Any:
    return getattr(trainer, f"_{stage}_hook")(batch)


def read_priorities(sampler: Any, row_count: int) -> dict[str, Any]:
    """Return the priorities of the first `row_count` rows. The sampler's `state_dict` covers its whole capacity."""
    priorities = torch.as_tensor(sampler._sum_tree[torch.arange(row_count, device=sampler.device)])
    return {"priorities": priorities, "max_priority": sampler._max_priority}


def write_priorities(sampler: Any, saved: dict[str, Any]) -> None:
    index = torch.arange(len(saved["priorities"]), device=sampler.device)
    sampler._sum_tree[index] = sampler._min_tree[index] = saved["priorities"].to(sampler.device)
    sampler._max_priority = tuple(x.to(sampler.device) if isinstance(x, Tensor) else x for x in saved["max_priority"])


def set_write_count(buffer: Any, row_count: int) -> None:
    cursor = {"_cursor": row_count % buffer.storage.max_size, "_write_count": row_count}
    buffer.writer.load_state_dict(buffer.writer.state_dict() | cursor)


def get_wrapped_env(gym_wrapper: Any) -> Any:
    return gym_wrapper._env


def set_remaining_steps(env: gymnasium.Env, steps: float) -> bool:
    """Make every `TimeLimit` wrapper truncate after `steps` more steps. Returns whether `env` has one."""
    has_time_limit = False
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            env._elapsed_steps, has_time_limit = env._max_episode_steps - steps, True  # type: ignore[assignment]
        env = env.env
    return has_time_limit


def has_native_autoreset(env: Any) -> bool:
    return vars(env).get("_torchrl_native_autoreset", False)


def get_serial_envs(env: Any) -> list[Any]:
    """Return the sub-environments of a started `SerialEnv`."""
    return env._envs
