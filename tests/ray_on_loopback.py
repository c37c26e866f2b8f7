"""Runs checks on a local Ray. test_ray.py starts this inside a namespace that has nothing but loopback."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import psutil


def start_ray():
    interfaces = [name for name, addresses in psutil.net_if_addrs().items() if addresses]
    assert interfaces == ["lo"], f"not isolated: {interfaces}"
    home = tempfile.mkdtemp(prefix="ray")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Otherwise Ray queries cloud metadata services.
    usage_sink = socket.socket()
    usage_sink.bind(("127.0.0.1", 0))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{usage_sink.getsockname()[1]}",
        GLOO_SOCKET_IFNAME="lo",
    )
    import ray
    from helpers import make_tiny_config

    from tqc_torchrl import make_trainer
    from tqc_torchrl.errors import InputError

    try:
        make_trainer(make_tiny_config(collector="ray"))
    except InputError as error:
        assert "no running Ray" in str(error) and not ray.is_initialized()
    else:
        raise AssertionError("make_trainer started or found a Ray cluster")
    settings = dict(include_dashboard=False, resources={"TPU": 0}, num_cpus=2, object_store_memory=10**8)
    ray.init(address="local", _node_ip_address="127.0.0.1", **settings)
    return usage_sink


def check_transitions(asynchronous):
    from counting import assert_no_false_or_lost_row

    assert_no_false_or_lost_row("n-step", dict(collector="ray", num_envs=2, asynchronous=asynchronous, out="n-step"))


def check_weights(asynchronous):
    from counting import assert_every_worker_gets_new_weights

    assert_every_worker_gets_new_weights(dict(collector="ray", num_envs=2, asynchronous=asynchronous))


def check_failure(fault, message):
    import pytest
    import ray
    from helpers import run_training

    from tqc_torchrl import load_policy
    from tqc_torchrl.errors import TrainingError

    env = dict(
        env="toy_envs:Faulty-v0", env_kwargs=dict(fault=fault, at=120, marker=os.path.abspath(f"{fault}-marker"))
    )
    with pytest.raises(TrainingError, match=f"worker 0 {message}"):
        run_training(collector="ray", worker_timeout=4, frames=10**6, out=fault, **env)
    assert load_policy(fault).metadata["frames"] >= 100 and ray.is_initialized()


if __name__ == "__main__":
    with start_ray():
        exec(sys.argv[1])
