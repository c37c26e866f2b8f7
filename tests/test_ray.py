"""Ray workers. Ray runs only in a subprocess whose network namespace has nothing but loopback."""

import subprocess
import sys

import pytest
from helpers import ROOT, get_subprocess_environment

pytestmark = pytest.mark.slow

# Leaving the PID namespace kills every Ray process. The host name must resolve without a network.
NAMESPACES = [
    "unshare",
    "--map-root-user",
    "--net",
    "--uts",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
LOOPBACK_ONLY = ["sh", "-c", 'ip link set lo up && hostname localhost && "$@"', "sh"]


def run_on_ray(code):
    command = [*NAMESPACES, *LOOPBACK_ONLY, sys.executable, ROOT / "tests/ray_on_loopback.py", code]
    result = subprocess.run(command, capture_output=True, text=True, env=get_subprocess_environment(), timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]


def test_workers_lose_no_transition_and_receive_new_weights():
    run_on_ray("check_transitions(asynchronous=False); check_weights(asynchronous=True)")


def test_worker_that_dies_or_is_stopped_ends_the_run():
    run_on_ray("check_failure('die', 'died'); check_failure('stop', 'did not respond')")
