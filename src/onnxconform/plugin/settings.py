"""The options of a pytest run, read and checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from onnxconform.baselines.entries import Baseline
from onnxconform.baselines.recording import read_for_recording
from onnxconform.core.errors import UsageError, printable, unknown_name
from onnxconform.core.packages import EXPORTING, STACK, installed
from onnxconform.core.target import FLOAT32
from onnxconform.corpus.reading import Corpus
from onnxconform.corpus.running import CorpusMatrix
from onnxconform.nodes.matrix import NodeMatrix
from onnxconform.options.flags import comma_separated, read_seconds
from onnxconform.options.keywords import PYTEST_FLAGS
from onnxconform.options.matrix import Matrix
from onnxconform.plugin.selection import Selection, Shard
from onnxconform.plugin.tiers import NODES, TIERS, Tier, names_only

_DEFAULT_TIMEOUT = 120.0
_DEFAULT_SAMPLES = 3
_WRITTEN = ("record", "results", "artifacts", "write-corpus")
DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
WORKER_INPUT = "onnxconform"
"""The key under which the controller tells an xdist worker what only it can know."""
_SETTINGS = pytest.StashKey["Settings"]()


@dataclass(frozen=True)
class Sweep:
    dtypes: tuple[str, ...]
    samples: int | None
    """Of each operator; None for all."""

    @classmethod
    def from_options(cls, values: Mapping[str, Any]) -> Sweep | None:
        written = values["samples"]
        if not values["sweep"]:
            if written or values["dtype"]:
                raise UsageError("dtype and samples are options of the sweep; ask for that too")
            return None
        if written and written != "all" and not (written.isdecimal() and int(written)):
            raise UsageError(f"samples must be a number above 0, or all, not {written!r}")
        dtypes = tuple(dict.fromkeys(comma_separated(values["dtype"]))) or ("float32",)
        for dtype in dtypes:
            if dtype not in DTYPES:
                raise unknown_name("dtype", dtype, DTYPES)
        return cls(dtypes, None if written == "all" else int(written or _DEFAULT_SAMPLES))


@dataclass(frozen=True)
class Settings:
    matrix: Matrix
    baselines: tuple[Baseline, ...]
    use_shipped_baselines: bool
    strict: bool
    record: Path | None
    results: Path | None
    artifacts: Path | None
    timeout: float
    isolated: bool
    cold: bool
    resume: bool
    shard: Shard
    tiers: tuple[Tier, ...]
    sweep: Sweep | None
    selection: Selection
    corpus: Corpus | None
    """The one to run."""
    corpus_to_write: Path | None

    @property
    def packages(self) -> tuple[str, ...]:
        """The installed ones that decide this run's verdicts."""
        exports = not isinstance(self.matrix, CorpusMatrix | NodeMatrix)
        stack = (name for name in STACK if exports or name not in EXPORTING)
        tiers = (tier.requires for tier in self.tiers if tier.requires)
        return (*stack, *tiers, *self.matrix.packages)

    @property
    def versions(self) -> dict[str, str]:
        """With those that a corpus was exported by."""
        return (self.corpus.versions if self.corpus else {}) | installed(*self.packages)

    @property
    def accepts_failures(self) -> bool:
        return bool(self.record or self.corpus_to_write)

    @classmethod
    def of(cls, config: pytest.Config) -> Settings:
        if _SETTINGS not in config.stash:
            config.stash[_SETTINGS] = cls._read(config)
        return config.stash[_SETTINGS]

    @classmethod
    def _read(cls, config: pytest.Config) -> Settings:
        values: dict[str, Any] = {}
        paths: dict[str, list[Path]] = {}
        for flag in PYTEST_FLAGS:
            given = config.getoption(flag.key)
            value = values[flag.name] = given or config.getini(flag.key)
            if flag.metavar in ("FILE", "DIR"):
                in_ini = not given and config.inipath
                base = in_ini.parent if in_ini else config.invocation_params.dir
                written = value if isinstance(value, list) else filter(None, [value])
                paths[flag.name] = [base / Path(path).expanduser() for path in written]
        if config.getoption("onnx_list"):  # A listing leaves no file, whatever the ini file says.
            values["resume"] = False
            paths |= {name: [] for name in _WRITTEN}
        record, results, artifacts, corpus_to_write, root = (
            next(iter(paths[name]), None) for name in (*_WRITTEN, "corpus")
        )
        if artifacts and artifacts.exists() and not artifacts.is_dir():
            raise UsageError(f"{artifacts} is not a folder, so bundles cannot go there")
        if values["resume"] and not results:
            raise UsageError("to resume, name the results file too")
        tiers = tuple(tier for tier in TIERS if tier.is_asked_for(config))
        for tier in tiers:
            tier.require_installed()
        corpus = Corpus.read(root) if root else None
        matrix = CorpusMatrix.of(corpus, values) if corpus else Matrix.from_options(values)
        if NODES in tiers and (names_only(config, NODES.package) or not find_spec("torch")):
            matrix = NodeMatrix.of(matrix)
        if corpus and (tiers or corpus_to_write):
            raise UsageError("a corpus is run as it is; choose its cases when you write it")
        if corpus_to_write and (matrix.shares_exports or values["resume"]):
            raise UsageError("a corpus is written in one go, and with one backend and provider")
        if corpus_to_write and matrix.precision != FLOAT32:
            raise UsageError("a corpus is written in float32; give the precision when you run it")
        if sent := worker_input_of(config):
            baselines = [Baseline.parse(text, Path(path)) for path, text in sent["baselines"]]
            selection = Selection(sent["pinned"], tuple(sent["uses"]))
        else:
            selection = Selection.read(paths["cases"], comma_separated(values["uses"]))
            baselines = [read_for_recording(record)] if record else []
            baselines += [Baseline.read(path) for path in paths["baseline"] if path != record]
        return cls(
            matrix=matrix,
            baselines=() if values["no-baseline"] else tuple(baselines),
            use_shipped_baselines=not values["no-baseline"],
            strict=values["strict"],
            record=record,
            results=results,
            artifacts=artifacts,
            timeout=read_seconds(values["timeout"]) if values["timeout"] else _DEFAULT_TIMEOUT,
            isolated=not values["no-isolation"],
            cold=values["cold"],
            resume=values["resume"],
            shard=Shard.parse(values["shard"]) if values["shard"] else Shard(),
            tiers=tiers,
            sweep=Sweep.from_options(values),
            selection=selection,
            corpus=corpus,
            corpus_to_write=corpus_to_write,
        )


def worker_input_of(config: pytest.Config) -> dict[str, Any]:
    """Empty but in a worker."""
    sent: dict[str, Any] = getattr(config, "workerinput", {}).get(WORKER_INPUT, {})
    return sent


@contextlib.contextmanager
def ending_on_usage_error() -> Iterator[None]:
    """One line and no traceback, before any test has run."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(printable(str(error))) from None
