"""Converts between one flat action box and Gymnasium's nested action spaces."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.specs import convert_dict_key

# JSON data, stored in the policy file. One of {"shape", "dtype"} with optional "low" and "high", {"tuple": [layout]}
# and {"dict": {name: layout}} with optional "keys". The list "keys" replaces the names, since those must be strings.
ActionLayout = dict[str, Any]


def get_action_layout(space: spaces.Space) -> ActionLayout:
    """Describe how `space` nests its boxes. Raises `InputError` unless each is a bounded float `Box`."""
    if isinstance(space, spaces.Dict):
        keys, sublayouts = list(map(convert_dict_key, space.keys())), map(get_action_layout, space.values())
        if all(isinstance(key, str) for key in keys):
            return {"dict": dict(zip(keys, sublayouts, strict=True))}
        return {"dict": {str(index): sublayout for index, sublayout in enumerate(sublayouts)}, "keys": keys}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [get_action_layout(subspace) for subspace in space]}
    box = ActionBox(space)
    assert isinstance(space, spaces.Box)
    layout = {"shape": list(box.shape), "dtype": np.dtype(space.dtype).name}
    # A float64 interval may contain no float32 value, such as [0.3, 0.3].
    if not all(space.contains(bound.numpy().reshape(box.shape).astype(space.dtype)) for bound in (box.low, box.high)):
        layout |= {"low": space.low.tolist(), "high": space.high.tolist()}
    return layout


def flatten_action_space(space: spaces.Space) -> spaces.Space:
    return space if isinstance(space, spaces.Box) else spaces.flatten_space(space)


def to_env_action(layout: ActionLayout, action: np.ndarray) -> Any:
    """Copy `action`, or a batch of actions, from the form of `flatten_action_space` to the env's own form."""
    if "shape" not in layout:
        return _unflatten_action(layout, action, 0)[0]
    env_action = np.array(action, layout["dtype"])
    return env_action.clip(layout["low"], layout["high"], out=env_action) if "low" in layout else env_action


def _unflatten_action(layout: ActionLayout, flat_action: np.ndarray, offset: int) -> tuple[Any, int]:
    """Return the sub-action that starts at `offset`, and the offset of the next one."""
    if "shape" in layout:
        end = offset + math.prod(layout["shape"])
        shape = (*flat_action.shape[:-1], *layout["shape"])
        return to_env_action(layout, flat_action[..., offset:end].reshape(shape)), end
    actions = []
    for sublayout in layout["dict"].values() if "dict" in layout else layout["tuple"]:
        action, offset = _unflatten_action(sublayout, flat_action, offset)
        actions.append(action)
    if "dict" in layout:
        return dict(zip(layout.get("keys") or layout["dict"], actions, strict=True)), offset
    return tuple(actions), offset
