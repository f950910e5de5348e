"""The options of a pytest run, read and checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from onnxconform.core.errors import UsageError, printable
from onnxconform.harness.options import parse_seconds
from onnxconform.plugin.matrix import Matrix
from onnxconform.plugin.options import OPTIONS
from onnxconform.results.baseline import Baseline
from onnxconform.results.recording import read_for_recording

_DEFAULT_TIMEOUT = 120.0
_SETTINGS = pytest.StashKey["Settings"]()


@dataclass(frozen=True)
class Settings:
    matrix: Matrix
    baselines: tuple[Baseline, ...]
    use_shipped_baselines: bool
    record: Path | None
    results: Path | None
    artifacts: Path | None
    timeout: float
    cold: bool

    @classmethod
    def of(cls, config: pytest.Config) -> Settings:
        if _SETTINGS not in config.stash:
            config.stash[_SETTINGS] = cls._read(config)
        return config.stash[_SETTINGS]

    @classmethod
    def _read(cls, config: pytest.Config) -> Settings:
        values: dict[str, Any] = {}
        paths: dict[str, list[Path]] = {}
        for option in OPTIONS:
            given = config.getoption(option.key)
            value = values[option.name] = given or config.getini(option.key)
            if option.metavar in ("FILE", "DIR"):
                in_ini = not given and config.inipath
                base = in_ini.parent if in_ini else config.invocation_params.dir
                written = value if isinstance(value, list) else filter(None, [value])
                paths[option.name] = [base / Path(path).expanduser() for path in written]
        record, results, artifacts = (
            next(iter(paths[name]), None) for name in ("record", "results", "artifacts")
        )
        if artifacts and artifacts.exists() and not artifacts.is_dir():
            raise UsageError(f"{artifacts} is not a folder, so bundles cannot go there")
        baselines = [read_for_recording(record)] if record else []
        baselines += [Baseline.read(path) for path in paths["baseline"] if path != record]
        return cls(
            matrix=Matrix.from_options(values),
            baselines=() if values["no-baseline"] else tuple(baselines),
            use_shipped_baselines=not values["no-baseline"],
            record=record,
            results=results,
            artifacts=artifacts,
            timeout=parse_seconds(values["timeout"]) if values["timeout"] else _DEFAULT_TIMEOUT,
            cold=values["cold"],
        )


@contextlib.contextmanager
def ending_on_usage_error() -> Iterator[None]:
    """One line and no traceback, before any test has run."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(printable(str(error))) from None
