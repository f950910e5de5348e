"""Calibration data that can be read again, since a search calls `quantize_static` many times."""

from __future__ import annotations

import copy
import functools
from typing import Any

_KEYWORD = "calibration_data_reader"


class _Rewinding:
    """A reader that starts again once it has been read to its end."""

    def __init__(self, reader: Any) -> None:
        self._feeds: list[Any] = []
        while feeds := reader.get_next():
            self._feeds.append(copy.deepcopy(feeds))  # A reader may reuse its buffers.
        self._feeds.append(None)
        self._position = -1

    def get_next(self) -> Any:
        self._position = (self._position + 1) % len(self._feeds)
        return self._feeds[self._position]


def repeatable(onnx_pass: Any) -> Any:
    """The same pass, unless it is a `partial` with a reader."""
    reader = getattr(onnx_pass, "keywords", {}).get(_KEYWORD)
    is_used_up = hasattr(reader, "get_next")
    return (
        functools.partial(onnx_pass, **{_KEYWORD: _Rewinding(reader)}) if is_used_up else onnx_pass
    )
