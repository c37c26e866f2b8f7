"""Runs the checks that require a GPU. Each job has a timeout and a log file, and a summary is printed last.

python recipes/benchmarks/gpu_checks.py --stages tests sizes recipe --output-directory gpu_checks

The jobs of the correctness stages run concurrently. Those of the timing stages run one at a time, afterwards.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import tyro

Stage = Literal[
    "tests", "sizes", "recipe", "agent-tests", "learning", "profile", "speed", "shapes", "agents", "simulators", "large"
]

_ROOT = Path(__file__).parents[2]
_PYTEST = "-m pytest -q -rfE --tb=short -p no:cacheprovider"
_CUDA_TEST_FILES = [
    f"tests/{path.name}"
    for path in sorted(_ROOT.glob("tests/test_*.py"))
    if "cuda.is_available()" in path.read_text() and path.name != "test_population.py"  # That is "agent-tests".
]
_CUDA_TESTS = f"{_PYTEST} {' '.join(_CUDA_TEST_FILES)} -k '(cuda or gpu) and not emulated'"
_RECIPE = "recipes/tqc_mujoco.py --env HalfCheetah-v5 --device cuda --quiet"
_SPEED = "recipes/benchmarks/speed.py --device cuda --repeats 1 --parallel-starts 16 --out {output}/speed.csv"
CORRECTNESS_JOBS = {
    # The parallel run fills the compile cache for the run in one process, which is the actual check.
    "tests": {"tests-parallel": f"{_CUDA_TESTS} -n 5", "tests": _CUDA_TESTS},
    "sizes": {"sizes": f"{_PYTEST} -m slow tests/test_cuda_graph.py -k ten_trainers"},
    "recipe": {
        "recipe": f"{_RECIPE} --frames 2e4 --out {{scratch}}/default",
        "recipe-wide": f"{_RECIPE} --frames 2e4 --preset small --critic-hidden 512 512 512 --out {{scratch}}/wide",
    },
    "agent-tests": {"agent-tests": f"{_PYTEST} -m '' tests/test_population.py -k cuda -n 3"},
    "learning": {
        f"learning-{precision}-{seed}": f"{_RECIPE} --frames 1e5 --eval-episodes 3 --seed {seed} {flag} "
        f"--out {{scratch}}/{precision}-{seed}"
        for precision, flag in (("float32", "--no-mixed-precision"), ("bfloat16", "--mixed-precision"))
        for seed in range(2)
    },
}
TIMING_JOBS = {
    "profile": {"profile": "recipes/benchmarks/profile_update.py --device cuda"},
    "speed": {"speed": f"{_SPEED} --suites main peers mixed-precision"},
    "shapes": {"shapes": f"{_SPEED} --suites shapes features"},
    "agents": {"agents": "recipes/benchmarks/agents.py --agents 32 --modes batched --config.device cuda"},
    "simulators": {"simulators": "recipes/benchmarks/simulators.py --device cuda --output-directory {output}"},
    # This takes hours, and continues from its checkpoints after a timeout.
    "large": {
        "large": "recipes/benchmarks/learning.py large large-long --device cuda --work {output}/runs "
        "--table {output}/learning.csv"
    },
}


def run_job(name: str, arguments: str, output_directory: Path, timeout: float, thread_count: int | None) -> bool:
    """Run Python with `arguments`, print its status and the end of its log, and return whether it succeeded."""
    log_path, start = output_directory / f"{name}.log", time.time()
    variables = {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables |= {"OMP_NUM_THREADS": str(thread_count)} if thread_count else {}
    with tempfile.TemporaryDirectory() as scratch, log_path.open("w") as log:
        command = [sys.executable, *shlex.split(arguments.format(output=output_directory, scratch=scratch))]
        options = {"stdout": log, "stderr": log, "env": os.environ | variables, "cwd": _ROOT}
        process = subprocess.Popen(command, process_group=0, **options)
        try:
            status = f"exit code {process.wait(timeout)}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = "timeout"
        for metrics_path in Path(scratch).glob("*/metrics.csv"):
            header, *rows = metrics_path.read_text().splitlines()
            print(header, *rows[-1:], sep="\n", file=log)
    tail = "\n".join(line[:200] for line in log_path.read_text().splitlines()[-(6 if thread_count else 40) :])
    print(f"== {name}: {status} after {time.time() - start:.0f} s\n{tail}", flush=True)
    return status == "exit code 0"


def main(
    stages: tuple[Stage, ...] = ("tests", "sizes", "recipe", "profile", "speed"),
    output_directory: Path = Path("gpu_checks"),
    timeout: float = 300,
) -> None:
    """Run the jobs of `stages`.

    Args:
        stages: "tests" runs the CUDA tests in one process, "sizes" trains ten trainers in one process, and
            "learning" compares float32 with mixed precision. See the job tables in this file for the others.
        output_directory: Receives the logs and the benchmark's table.
        timeout: The limit for each job, in seconds.
    """
    output_directory = output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    concurrent, sequential = (
        [job for stage in stages for job in table.get(stage, {}).items()] for table in (CORRECTNESS_JOBS, TIMING_JOBS)
    )
    with ThreadPoolExecutor(len(concurrent) + 1) as pool:
        successes = list(pool.map(lambda job: run_job(*job, output_directory, timeout, thread_count=1), concurrent))
    successes += [run_job(*job, output_directory, timeout, thread_count=None) for job in sequential]
    sys.exit(0 if all(successes) else f"{successes.count(False)} of {len(successes)} jobs failed.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
