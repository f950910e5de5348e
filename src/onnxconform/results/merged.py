"""Several results files as one run, and what is missing from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxconform.core.errors import UsageError, headline
from onnxconform.core.packages import combined
from onnxconform.core.target import FLOAT32
from onnxconform.core.verdicts import Verdict
from onnxconform.results.journal import ResultsFile
from onnxconform.results.records import Key, Record

_MOST_SHARDS_NAMED = 20
_MOST_CASES_NAMED = 5


@dataclass(frozen=True)
class MergedResults:
    records: list[Record]
    """One for each case and target, in their order."""
    versions: dict[str, str]
    gaps: list[str]
    """Why it has fewer results than it should."""
    remarks: list[str]
    translatable: dict[str, list[str]]
    """By exporter, the operators that it says it can translate."""

    @classmethod
    def read(cls, paths: Sequence[Path]) -> MergedResults:
        """A folder stands for the `.jsonl` files under it. Of two results, the later counts."""
        files = [run for p in paths for file in _files_at(p) for run in ResultsFile.read_all(file)]
        latest: dict[Key, Record] = {}
        disputed = set()
        for record in (record for file in files for record in file.records):
            if latest.get(record.key, record).verdict is not record.verdict:
                disputed.add(record.key)
            latest[record.key] = record
        remarks = [
            f"{path} was judged as computing in {precision}"
            for path, precision in {file.path: file.precision for file in files}.items()
            if precision != FLOAT32
        ]
        if disputed:
            remarks.append(f"{len(disputed)} results were given two verdicts; the later counts")
        if stale := sorted({record.case for record in latest.values() if record.stale}):
            more = " and more" if len(stale) > _MOST_CASES_NAMED else ""
            named = ", ".join(stale[:_MOST_CASES_NAMED]) + more
            remarks.append(f"known failures now pass, so their entries must go: {named}")
        gaps = [*(gap for file in files for gap in _gaps_in(file)), *_missing_shards(files)]
        records = [latest[key] for key in sorted(latest)]
        gaps += without_a_verdict(records)
        translatable = {name: own for file in files for name, own in file.translatable.items()}
        versions = combined(file.header["versions"] for file in files)
        return cls(records, versions, gaps, remarks, translatable)

    @property
    def warnings(self) -> list[str]:
        return [*self.gaps, *self.remarks]

    @property
    def stack(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


def without_a_verdict(records: Sequence[Record]) -> list[str]:
    """A line for each provider that was never tested, or one line if nothing was."""
    judged = {record.target.provider for record in records if record.verdict is not Verdict.SKIPPED}
    untested = sorted({record.target.provider for record in records if record.is_untested} - judged)
    if records and not (judged or untested):
        return [f"every case was skipped; the first says: {headline(records[0].message)}"]
    return [f"{provider} took no node of any case, so it was not tested" for provider in untested]


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.rglob("*.jsonl"))):
        raise UsageError(f"{path} is a folder with no .jsonl file in it")
    return files


def _gaps_in(file: ResultsFile) -> Iterator[str]:
    count = len({record.key for record in file.records})
    if file.cut_off:
        yield f"{file.path} is cut off in its last line, which is left out"
    if file.plan and count < file.plan.results:
        yield (
            f"{file.path} has {count} of {file.plan.results} results: the run was cut short, "
            "or tests raised errors of their own"
        )
    elif not count:
        yield f"{file.path} has no results: the run was cut short, or had no case to run"


def _missing_shards(files: Sequence[ResultsFile]) -> Iterator[str]:
    runs: defaultdict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for file in files:
        if file.plan:
            runs[file.plan.selection, file.plan.shards][file.plan.shard] = file.path
    for (_, shards), present in runs.items():
        candidates = range(1, min(shards, len(present) + _MOST_SHARDS_NAMED) + 1)
        if missing := [f"{shard}/{shards}" for shard in candidates if shard not in present]:
            more = " and more" if len(missing) < shards - len(present) else ""
            which = (
                f"shards {', '.join(missing)}{more} are"
                if missing[1:]
                else f"shard {missing[0]} is"
            )
            yield f"{which} missing from the run of {present[min(present)]}"
