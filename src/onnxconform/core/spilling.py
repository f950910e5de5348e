"""Keeping large arrays on disk, since a diagnosis looks at every value of a run."""

from __future__ import annotations

import functools
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from onnxconform.core.tolerance import Array

LARGEST_IN_MEMORY = 1 << 24


class Kept:
    """A large array is mapped anew each time it is asked for, and takes memory only meanwhile."""

    def __init__(self, array: Array | Callable[[], Array]) -> None:
        """A function maps one that is on disk already."""
        self._source = array
        if not (callable(array) or array.nbytes <= LARGEST_IN_MEMORY or array.dtype.hasobject):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            np.ascontiguousarray(array).tofile(file)
            self._source = functools.partial(np.memmap, file, array.dtype, "r", shape=array.shape)

    @property
    def array(self) -> Array:
        return np.asarray(self._source()) if callable(self._source) else self._source
