"""The policy file's formats and validation, and observation keys in policy and ONNX files."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT
from tensordict import TensorDict
from torch import nn
from toy_envs import make_box

from tqc_torchrl import ObservationEncoder, load_policy, make_actor
from tqc_torchrl.envs.actions import get_action_layout
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.persistence.policy_file import load_initial_policy, read_policy_metadata, save_policy
from tqc_torchrl.policy.export import export_onnx
from tqc_torchrl.policy.policy import Policy

VECTOR_SPACE, ACTION_SPACE = make_box(-1, 1, 3), make_box(-2, 2, 2)
POLICY_PATH = Path("policy.npz")


def make_policy(observation_space=VECTOR_SPACE, **actor_kwargs):
    encoder = ObservationEncoder(observation_space, normalize=True)
    actor = make_actor(encoder, ACTION_SPACE, **{"hidden_sizes": [8]} | actor_kwargs)
    return Policy(actor, encoder.fields, get_action_layout(ACTION_SPACE), metadata={"alpha": 0.5, "frames": 7})


def read_archive(path):
    with np.load(path) as file:
        return json.loads(str(file["header"])), {name: file[name] for name in file.files if name != "header"}


def list_json_paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from list_json_paths(child, (*path, key))


def replace_json_value(root, path, value):
    parent = root = copy.deepcopy(root)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return root


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name)
def test_stored_policy_gives_the_same_actions_before_and_after_upgrade(fixture):
    expected, policy = json.loads((fixture / "expected.json").read_text()), load_policy(fixture / "run")
    save_policy(policy, POLICY_PATH)
    header, _ = read_archive(POLICY_PATH)
    assert header["format_version"] == 3 and header["metadata"]["frames"] == 250 and "action_layout" in header
    for loaded in (policy, load_policy(POLICY_PATH)):
        np.testing.assert_allclose(loaded.act(expected["observations"]), expected["actions"], atol=1e-5)


def test_activation_and_backbone_are_restored():
    def create_backbone(feature_size):
        return nn.Linear(feature_size, 5)

    policy = make_policy(activation="tanh", backbone=create_backbone)
    save_policy(policy, POLICY_PATH)
    with pytest.raises(InputError, match=r"load_policy\(run, backbone=...\)"):
        load_policy(POLICY_PATH)
    assert np.array_equal(load_policy(POLICY_PATH, backbone=create_backbone).act([1, 2, 3]), policy.act([1, 2, 3]))


@pytest.mark.parametrize(
    "modify",
    [
        lambda policy: policy.load_state_dict(make_policy().state_dict()),
        lambda policy: policy.load_state_dict(make_policy().state_dict(), assign=True),
        lambda policy: policy.actor.layers[-1].bias.data.add_(1),
        lambda policy: policy.share_memory().actor.layers[-1].bias.add_(1),
        lambda policy: setattr(policy.actor.layers[-1].bias, "data", torch.ones(4)),
        lambda policy: policy.actor.layers.__setitem__(0, nn.Linear(3, 8)),
        lambda policy: setattr(policy, "actor", make_policy().actor),
        lambda policy: policy.actor.encoder.observe(TensorDict(observation=torch.rand(50, 3), batch_size=[50])),
    ],
)
@pytest.mark.parametrize("clone", [lambda policy: policy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_act_uses_the_current_weights(modify, clone):
    save_policy(make_policy(), POLICY_PATH)
    policy, observation = load_policy(POLICY_PATH), torch.ones(3)
    previous_action = policy.act(observation.numpy())
    policy = clone(policy)
    modify(policy)
    expected = policy.actor.act([observation]).detach().numpy()
    assert not np.allclose(expected, previous_action)
    np.testing.assert_allclose(policy.act(observation.numpy()), expected, atol=1e-5)


def test_any_corrupt_header_value_loads_or_gives_one_line():
    space = spaces.Dict(mode=spaces.Discrete(3), joints=VECTOR_SPACE, pixels=spaces.Box(0, 255, (16, 16), np.uint8))
    save_policy(make_policy(space), POLICY_PATH)
    (header, weights), rng, observation = read_archive(POLICY_PATH), np.random.default_rng(0), space.sample()
    values = [None, -1, 0, 1.5, 10**9, 10**30, "text", [], {}, [10**6, 10**6], [[1]], True, {"shape": 1}]
    for path in list_json_paths(header):
        for index in rng.choice(len(values), 3, replace=False):
            np.savez("corrupt.npz", header=json.dumps(replace_json_value(header, path, values[index])), **weights)
            try:
                load_policy("corrupt.npz").act(observation)
            except InputError as error:
                assert "\n" not in str(error) and len(str(error)) < 400


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("network", "hidden_sizes"), [10**6, 10**6], "require more than"),
        (("fields", 0, "shape"), [10**7], "require more than"),
        (("fields", 0, "shape"), [10**5] * 3, "too large"),
        (("fields", 0, "shape"), [3, 4000, 4000], "require more than"),
        (("frame_stack",), 10**9, "inconsistent"),
        (("network", "norm"), 3, "norm is 3"),
        (("action_layout", "dtype"), "int8", "dtype is 'int8'"),
        (("metadata", "alpha"), "high", "metadata is"),
    ],
)
def test_malformed_header_names_the_cause(path, value, message):
    save_policy(make_policy(), POLICY_PATH)
    header, weights = read_archive(POLICY_PATH)
    np.savez(POLICY_PATH, header=json.dumps(replace_json_value(header, path, value)), **weights)
    for read in (load_policy, read_policy_metadata):
        with pytest.raises(InputError, match=f"damaged header.*{message}"):
            read(POLICY_PATH)


def test_initial_policy_requires_equal_architecture_and_bounds():
    saved, actor = make_policy(), make_policy().actor
    save_policy(saved, POLICY_PATH)
    assert load_initial_policy(POLICY_PATH, actor, actor.box) == saved.metadata
    assert torch.equal(actor.layers[0].weight, saved.actor.layers[0].weight)
    for kwargs, message in [({"norm": "layer"}, "actor_norm none"), ({"hidden_sizes": [9]}, "do not fit")]:
        with pytest.raises(InputError, match=message):
            load_initial_policy(POLICY_PATH, make_policy(**kwargs).actor, actor.box)
    with pytest.raises(InputError, match="other action bounds"):
        load_initial_policy(POLICY_PATH, actor, ActionBox(2))


def test_any_observation_key_works_in_policy_and_onnx_files():
    export_onnx(make_policy(), "plain.onnx")
    graph = onnx.load("plain.onnx").graph
    internal_names = [graph.initializer[0].name, graph.node[-1].input[0]]
    keys = ["linear", "action", "observation_action", "batch", "header", "a/b", "関節 1", 7, *internal_names]
    keys.append(internal_names[0].removeprefix("policy/"))
    space = spaces.Dict([*((key, make_box(-1, 1, 1)) for key in keys), ("a", spaces.Dict(b=make_box(-1, 1, 1)))])
    original, observation = make_policy(space), space.sample()
    save_policy(original, POLICY_PATH)
    policy = load_policy(POLICY_PATH)
    np.testing.assert_allclose(policy.act(observation), original.act(observation), atol=1e-6)

    export_onnx(policy, "policy.onnx")
    onnx.checker.check_model("policy.onnx", full_check=True)
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [value.name for value in session.get_inputs()]
    expected_names = ["observation_observation_action" if key == "action" else str(key) for key in keys]
    assert names == [*expected_names, "observation_a/b"]
    inputs = {name: field.read(observation)[None] for name, field in zip(names, policy.fields, strict=True)}
    np.testing.assert_allclose(session.run(["action"], inputs)[0][0], policy.act(observation), atol=1e-5)


def test_tensordict_may_have_a_reserved_name_without_prefix():
    policy, value = make_policy(spaces.Dict(reward=VECTOR_SPACE)), torch.ones(3)
    assert torch.equal(*(policy(TensorDict({key: value}))["action"] for key in ("reward", "observation_reward")))


def test_export_validates_its_path_first():
    Path("directory.onnx").mkdir()
    for path in ("policy.npz", "missing/policy.onnx", "directory.onnx"):
        with pytest.raises(InputError, match=path):
            export_onnx(make_policy(), path)
