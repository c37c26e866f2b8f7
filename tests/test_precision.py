import threading

import pytest
import torch
from helpers import make_loss, make_random_batch

from tqc_torchrl import TQCStepper
from tqc_torchrl.precision import use_onednn_matmul, use_tf32_matmul

BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)


@pytest.fixture(autouse=True)
def restore_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (*BACKENDS, torch.backends):
        backend.fp32_precision = "none"


def read_settings():
    return torch.get_float32_matmul_precision(), *(backend.fp32_precision for backend in BACKENDS)


@pytest.mark.parametrize("precision", [None, "highest", "high", "medium"])
def test_an_update_restores_the_callers_matmul_precision(precision):
    if precision:
        torch.set_float32_matmul_precision(precision)
    expected = read_settings()
    TQCStepper(make_loss(), compile=False).update(make_random_batch(8))
    with use_tf32_matmul():
        assert torch.backends.cuda.matmul.allow_tf32
    assert read_settings() == expected


def test_an_inherited_precision_stays_inherited():
    torch.backends.fp32_precision = "tf32"
    with use_tf32_matmul(), use_onednn_matmul():
        assert torch.backends.cuda.matmul.allow_tf32
    torch.backends.fp32_precision = "ieee"
    assert [backend.fp32_precision for backend in BACKENDS] == ["ieee", "ieee"]


@pytest.mark.parametrize("use_precision", [use_onednn_matmul, use_tf32_matmul])
def test_overlapping_threads_restore_the_precision(use_precision):
    expected, has_entered, may_exit = read_settings(), threading.Event(), threading.Event()

    def hold_context():
        with use_precision():
            has_entered.set()
            may_exit.wait(10)

    thread = threading.Thread(target=hold_context)
    with use_precision():
        active = [backend.fp32_precision for backend in BACKENDS]
        thread.start()
        has_entered.wait(10)
    assert [backend.fp32_precision for backend in BACKENDS] == active
    may_exit.set()
    thread.join()
    assert read_settings() == expected


def test_inductor_accepts_the_tf32_flags():
    with use_tf32_matmul():
        assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).sum() == 8
