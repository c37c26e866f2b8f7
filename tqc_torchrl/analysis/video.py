"""Video recording of an env."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tqc_torchrl.errors import InputError, TrainingError, get_first_line
from tqc_torchrl.files import write_bytes_atomically

_FRAME_RATE = 30
_FREE_CAMERA_ID = -1


def select_tracking_camera(env: Any) -> None:
    """Switch to the MuJoCo model's ``track`` camera, if it has one. Gymnasium's default camera is static."""
    if (renderer := _get_mujoco_renderer(env)) and renderer.camera_id == _FREE_CAMERA_ID:
        with suppress(KeyError):
            renderer.camera_id = renderer.model.camera("track").id


def disable_software_shadows(env: Any) -> None:
    """Under OSMesa, shadows take two thirds of the rendering time."""
    if (renderer := _get_mujoco_renderer(env)) and os.environ.get("MUJOCO_GL") == "osmesa":
        renderer.model.light_castshadow[:] = False


@contextmanager
def record_video(env: Any, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each env step. `path` is written only if the block succeeds.

    The video plays in real time, and skips steps to stay below 60 frames per second.
    """
    import imageio.v2 as imageio

    if getattr(env, "render_mode", None) != "rgb_array" or hasattr(env, "num_envs"):
        raise InputError("A video requires a single Gymnasium env that supports render_mode='rgb_array'.")
    steps_per_second, step_counter = env.metadata.get("render_fps") or _FRAME_RATE, itertools.count()
    stride = max(1, int(steps_per_second // _FRAME_RATE))

    def record_frame() -> None:
        if next(step_counter) % stride == 0:
            frame = _render_frame(env)
            try:
                writer.append_data(frame)
            except (OSError, ValueError) as error:
                raise TrainingError(f"Cannot encode {path}: {get_first_line(error)}") from error

    with tempfile.TemporaryDirectory() as directory:
        encoded_path = Path(directory, "video.mp4")
        with imageio.get_writer(encoded_path, fps=steps_per_second / stride, macro_block_size=2) as writer:
            yield record_frame
        # imageio ignores ffmpeg's exit status. An MP4's index, the moov box, is written last.
        if not encoded_path.exists() or b"moov" not in (content := encoded_path.read_bytes()):
            raise TrainingError(f"Cannot encode {path}: ffmpeg did not finish. Check the free space in {directory}.")
        write_bytes_atomically(path, content)


def _render_frame(env: Any) -> np.ndarray:
    try:
        return np.asarray(env.render())
    except Exception as error:  # Rendering libraries share no exception type.
        raise InputError(
            f"The env cannot render: {error} (Without a display, MuJoCo requires the system's OSMesa or EGL library.)"
        ) from error


def _get_mujoco_renderer(env: Any) -> Any:
    return getattr(getattr(env, "unwrapped", None), "mujoco_renderer", None)
