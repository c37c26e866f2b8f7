"""Writes run directories with given learning curves, without training."""

from helpers import make_tiny_config

from tqc_torchrl.persistence.run_directory import RunDirectory


def write_run(path, returns=(-50, 0), manifest=None, **settings):
    """`returns` are the evaluations at frames 100, 200 and so on. An empty string is a row without evaluation."""
    run = RunDirectory(path)
    run.create(make_tiny_config(**settings).resolved(), **manifest or {})
    run.unlock()
    rows = [f"{100 * index},{index},{value},{1 / index}\n" for index, value in enumerate(returns, start=1)]
    run.metrics_file.write_text("".join(["frames,seconds,eval_return,alpha\n", *rows]))
