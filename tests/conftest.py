import os

import pytest
import torch
import toy_envs  # noqa: F401  (registers them)

# The clients read these on import, here and in subprocesses. No test may contact a tracking service.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test its own working directory and seed, and one thread, since the networks are tiny."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(params=["eager", "compiled"])
def maybe_compile(request):
    torch.compiler.reset()
    return (lambda f: f) if request.param == "eager" else (lambda f: torch.compile(f, fullgraph=True, dynamic=False))
