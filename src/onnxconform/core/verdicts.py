"""How a check can end, and who can be at fault."""

from __future__ import annotations

from enum import StrEnum


class Verdict(StrEnum):
    PASS = "pass"
    UNSUPPORTED = "unsupported"
    EXPORT_ERROR = "export_error"
    IGNORED_REQUEST = "ignored_request"
    INVALID_MODEL = "invalid_model"
    NO_KERNEL = "no_kernel"
    RUNTIME_ERROR = "runtime_error"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    CRASH = "crash"
    TIMEOUT = "timeout"
    # These two are verdicts on a test: no single check ends in them.
    WRONG_STRUCTURE = "wrong_structure"
    SKIPPED = "skipped"


class Blame(StrEnum):
    EXPORTER = "exporter"
    OPTIMIZER = "optimizer"
    RUNTIME = "runtime"
    RUNTIME_OPTIMIZER = "runtime_optimizer"
    MODEL = "model"
    UNKNOWN = "unknown"


RUNTIME_BLAMES = (Blame.RUNTIME, Blame.RUNTIME_OPTIMIZER)
DEATHS = (Verdict.CRASH, Verdict.TIMEOUT)
