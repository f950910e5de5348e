"""Keeping large arrays on disk, since a diagnosis looks at every value of a run."""

from __future__ import annotations

import tempfile
import weakref

import numpy as np

from onnxconform.core.tolerance import Array

LARGEST_IN_MEMORY = 1 << 24


class Kept:
    """A large array is mapped anew each time it is asked for, and takes memory only meanwhile."""

    def __init__(self, array: Array) -> None:
        self._form = array.dtype, array.shape
        self._array: Array | None = array
        if array.nbytes > LARGEST_IN_MEMORY and not array.dtype.hasobject:
            self._array, self._file = None, tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            np.ascontiguousarray(array).tofile(self._file)

    @property
    def array(self) -> Array:
        if self._array is not None:
            return self._array
        dtype, shape = self._form
        return np.asarray(np.memmap(self._file, dtype, "r", shape=shape))
