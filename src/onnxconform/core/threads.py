"""Whether a check has the process to itself."""

from __future__ import annotations

import threading

OWN_THREAD = "onnxconform"
"""The name of our threads, which only wait on a pipe."""


def is_alone() -> bool:
    current = threading.current_thread()
    return all(each is current or each.name == OWN_THREAD for each in threading.enumerate())
