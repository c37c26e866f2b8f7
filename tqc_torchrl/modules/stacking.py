"""Builds an ensemble from a user's critic module, or list of modules, by stacking their tensors."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.parameters import get_named_tensors


def create_permuted_copies(critic: nn.Module, count: int, shared_tensors: Iterable[Tensor]) -> list[nn.Module]:
    """Return `critic` and ``count - 1`` distinct copies of it, all of which hold the same `shared_tensors`.

    A copy has the rows and columns of each trainable matrix permuted. It computes a different function, but keeps
    the properties of the user's initialization: scale, orthogonality, sparsity and biases.
    """
    shared = {id(tensor): tensor for tensor in shared_tensors}
    members = [critic, *(copy.deepcopy(critic, dict(shared)) for _ in range(count - 1))]
    for member in members[1:]:
        for weight in member.parameters():
            if id(weight) not in shared and not is_lazy(weight) and weight.requires_grad and weight.ndim > 1:
                rows, columns = (torch.randperm(size) for size in weight.shape[:2])
                weight.data.copy_(weight.data[rows][:, columns])
    return members


def find_common_tensors(members: Sequence[nn.Module]) -> list[Tensor]:
    """Return the tensors of submodules that distinct members all share, such as a trunk under several heads."""
    tensors_by_id = [{id(tensor): tensor for tensor in get_named_tensors(member).values()} for member in members]
    common_ids = set(tensors_by_id[0]).intersection(*tensors_by_id[1:])
    return [] if len(common_ids) == len(tensors_by_id[0]) else [tensors_by_id[0][key] for key in common_ids]


def stack_tensors(members: Sequence[nn.Module], shared_tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the members' tensors by name, stacked to ``[N, ...]`` unless they are in `shared_tensors`.

    The stacked tensor of a lazy layer is uninitialized, so that an optimizer can hold it before it has a shape.
    """
    _validate_same_structure(members)
    results = {id(tensor): tensor for tensor in shared_tensors}
    template = get_named_tensors(members[0])
    for name, tensor in template.items():
        if id(tensor) in results:
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_lazy(tensor):
            lazy_class = UninitializedParameter if is_parameter else UninitializedBuffer
            results[id(tensor)] = lazy_class(requires_grad=tensor.requires_grad, device=tensor.device)  # type: ignore[call-arg]
        else:
            values = stack_values(members, name)
            results[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    return {name: results[id(tensor)] for name, tensor in template.items()}


def stack_values(members: Sequence[nn.Module], name: str) -> Tensor:
    return torch.stack([get_named_tensors(member)[name].detach() for member in members])


def _validate_same_structure(members: Sequence[nn.Module]) -> None:
    def get_structure(member: nn.Module) -> object:
        shapes = {name: None if is_lazy(tensor) else tensor.shape for name, tensor in get_named_tensors(member).items()}
        # torch.nn.utils.parametrize creates one class per instance, so compare the names.
        return shapes, [type(module).__qualname__ for module in member.modules()]

    if any(get_structure(member) != get_structure(members[0]) for member in members[1:]):
        raise InputError("The critics in a list must all have the same layers and sizes.")
