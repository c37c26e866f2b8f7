"""A versioned double buffer in shared memory, through which a learner process publishes the actor's weights."""

import mmap
import os
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_HEADER = np.dtype([("version", "i8"), ("is_ready", "i8"), ("checkpointed_frames", "i8")])


class WeightBuffer:
    """Maps the file `descriptor`, which it sizes for tensors like `example`. One process writes, and one reads.

    Neither ever waits: the writer alternates between two slots, and the reader skips a slot whose checksum shows
    a write in progress. `header` also carries the learner's status.
    """

    def __init__(self, descriptor: int, example: Mapping[str, Tensor]) -> None:
        self._names = list(example)
        columns = [(f"f{index}", t.numpy(force=True).dtype, t.shape) for index, t in enumerate(example.values())]
        payload = np.dtype([("frames", "i8"), *columns], align=True)
        layout = np.dtype([("header", _HEADER), ("checksums", "i8", 2), ("slots", payload, 2)], align=True)
        os.ftruncate(descriptor, layout.itemsize)
        memory = np.frombuffer(mmap.mmap(descriptor, layout.itemsize), layout)
        self.header, self._checksums, self._slots = memory["header"][0], memory["checksums"][0], memory["slots"][0]
        self._copy, self._read_version = np.zeros(1, payload), 0
        self._weights = {name: torch.from_numpy(self._copy[f"f{i}"])[0] for i, name in enumerate(self._names)}

    def write(self, weights: Mapping[str, Tensor], frames: int) -> None:
        """Publish `weights`, which were trained on the first `frames` frames."""
        version = int(self.header["version"]) + 1
        slot = self._slots[version % 2 :][:1]
        slot["frames"] = frames
        for index, name in enumerate(self._names):
            slot[f"f{index}"] = weights[name].numpy()
        self._checksums[version % 2] = zlib.crc32(slot.view(np.uint8).data)
        self.header["version"] = version

    def read_if_newer(self) -> tuple[Mapping[str, Tensor], int] | None:
        """Return new weights and their frame count, or None. The tensors are overwritten by the next call."""
        if (version := int(self.header["version"])) == self._read_version:
            return None
        self._copy.view(np.uint8)[:] = self._slots[version % 2 :][:1].view(np.uint8)
        if zlib.crc32(self._copy.view(np.uint8).data) != self._checksums[version % 2]:
            return None
        self._read_version = version
        return self._weights, int(self._copy["frames"][0])
