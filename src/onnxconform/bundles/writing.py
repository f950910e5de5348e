"""A failure as a folder: ONNX test data, `meta.json`, and a report to paste into a bug tracker."""

from __future__ import annotations

import base64
import contextlib
import csv
import dataclasses
import itertools
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import BUILT_IN
from onnxconform.bundles.scripts import (
    BEFORE_PASSES,
    ReproScript,
    ScriptWriter,
    graph_script,
    rerun_script,
)
from onnxconform.core.errors import describe, headline, printable
from onnxconform.core.files import taking_turns
from onnxconform.core.packages import environment
from onnxconform.core.result import LayerError, Result
from onnxconform.core.shell import command_line, quoted
from onnxconform.execution.task import RunPolicy
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import grouped_for
from onnxconform.options.parsed import Options
from onnxconform.testdata.folders import (
    LAYERS_FILE,
    MASKS_FILE,
    META_FILE,
    REPORT_FILE,
    drafting,
    files_in,
    foreign_file,
    read_meta,
    write_meta,
)
from onnxconform.testdata.layout import DataSet, write_test_data
from onnxconform.verifier.workspace import Reproducer

SCRIPT_FILE = "repro.py"
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Bundler:
    """Leaves the bundle of a task's failure, in the caller's process."""

    name: str = "model"
    """For its folder, where the policy has no title."""
    packages: Callable[[], list[str]] = list
    """Those under test, whose versions it names."""
    script: ScriptWriter = rerun_script

    @classmethod
    def for_a_graph(cls, options: Options, name: str = "model") -> Bundler:
        return cls(name, lambda: options.packages, partial(graph_script, options))

    def __call__(self, result: Result, reproducer: Reproducer | None, policy: RunPolicy) -> Result:
        write_script = self.script
        if policy.failed_assertion is not None:  # Only the test can show it again.
            write_script, reproducer = rerun_script, reproducer and reproducer.of_an_assertion()
        try:
            script = write_script(result, reproducer, policy)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            script, problem = rerun_script(result, reproducer, policy), headline(describe(error))
            result = result.noting(f"the bundle's script cannot hold what failed: {problem}")
        try:
            return dataclasses.replace(
                result, bundle=self._write(result, reproducer, policy, script)
            )
        except OSError as error:
            return result.noting(f"no bundle was written: {error}")

    def _write(
        self,
        result: Result,
        reproducer: Reproducer | None,
        policy: RunPolicy,
        script: ReproScript | None,
    ) -> Path:
        """Whole or not at all."""
        assert policy.artifacts is not None
        title, replay = policy.title or self.name, ""
        with _new_bundle(policy.artifacts, title, replace=bool(policy.title)) as (folder, draft):
            if reproducer and reproducer.model:
                _write_data(draft, reproducer)
                if given := reproducer.given_to_the_passes(result):
                    _write_data(draft / BEFORE_PASSES, given)
                if not reproducer.terms.get("is_assertion"):
                    replay = _replay_command(folder, reproducer.target, with_passes=bool(given))
            if result.layers:
                with (draft / LAYERS_FILE).open("w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows([LayerError._fields, *result.layers])
            meta = _meta(title, result, reproducer, policy.command or replay, self.packages())
            report = _report(meta, result, replay)
            if script:
                (draft / SCRIPT_FILE).write_text(script.code, encoding="utf-8")
                for name, content in script.files.items():
                    (draft / name).write_bytes(content)
                report += f"\n{_about(script)}\n"
            (draft / REPORT_FILE).write_text(report, encoding="utf-8")
            write_meta(draft, meta)
        return folder


@contextlib.contextmanager
def _new_bundle(parent: Path, title: str, *, replace: bool) -> Iterator[tuple[Path, Path]]:
    """Its folder, which no other process can take meanwhile, and the draft to fill."""
    with taking_turns(parent / "bundles"):
        folder = _free_folder(parent, title, replace=replace)
        with drafting(folder) as draft:
            yield folder, draft


def _free_folder(parent: Path, title: str, *, replace: bool) -> Path:
    name = re.sub(r"[^\w.+@-]+", "_", title, flags=re.ASCII).strip("._-") or "model"
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{zlib.crc32(title.encode()):08x}"
    folders = (parent / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(
        folder
        for folder in folders
        if not folder.exists()
        or (replace and folder.is_dir() and not foreign_file(folder, title=title))
    )


def _replay_command(folder: Path, target: Mapping[str, Any], *, with_passes: bool) -> str:
    flags = [f"--pass={name}" for name in target["passes"] if with_passes]
    flags += [] if target["backend"] in BUILT_IN else [f"--backend={target['backend']}"]
    return command_line(["onnxconform", "replay", str(folder), *flags])


def _write_data(folder: Path, reproducer: Reproducer) -> None:
    assert reproducer.model is not None
    folder.mkdir(exist_ok=True)
    model, expected = StoredModel.read(reproducer.model), reproducer.expected
    outputs = grouped_for(model.proto.graph, [output.value for output in expected])
    write_test_data(folder, model, [DataSet(reproducer.inputs, outputs)])
    masks: dict[str, Any] = {str(n): o.mask for n, o in enumerate(expected) if o.mask is not None}
    if masks:
        np.savez(folder / MASKS_FILE, **masks)


def _meta(
    title: str, result: Result, reproducer: Reproducer | None, command: str, packages: Sequence[str]
) -> dict[str, Any]:
    meta: dict[str, Any] = {
        "title": title,
        "verdict": result.verdict,
        "blame": result.blame,
        "message": result.messages[0],
        "command": command,
        **environment(*packages),
    }
    if reproducer:
        meta["target"] = reproducer.target
        meta["tolerance"] = vars(reproducer.tolerance)
        meta |= reproducer.terms
        meta["outputs"] = [
            {"path": out.path, "is_number": out.is_number, "usual_magnitude": out.usual_magnitude}
            | ({} if out.is_compared else {"is_compared": False})
            for out in reproducer.expected
        ]
    return meta


def _report(meta: dict[str, Any], result: Result, replay: str) -> str:
    facts = meta.get("target", {}) | meta["versions"] | {"platform": meta["platform"]}
    sections = [
        f"# {result.verdict} (blame: {result.blame})",
        _code_block(f"{headline(meta['title'])}\n\n{result.details}"),
        *_left_out_of_the_report(result),
        "## Environment",
        _code_block("\n".join(f"{name}: {value}" for name, value in facts.items())),
    ]
    if commands := dict.fromkeys(filter(None, (meta["command"], replay))):
        sections += ["## To repeat it", _code_block("\n".join(commands))]
    if replay:
        sections.append(
            "`model.onnx` is the model. `test_data_set_0` holds its inputs, and the outputs "
            "that are expected for them."
        )
    return "\n\n".join(sections) + "\n"


def _left_out_of_the_report(result: Result) -> Iterator[str]:
    if result.whole_message:
        yield from ("## The whole error", _code_block(printable(result.whole_message)))
    if notes := [note for note in map(printable, result.notes) if note not in result.details]:
        yield from ("## Further notes", _code_block("\n".join(notes)))


def _about(script: ReproScript) -> str:
    use = f"`python {SCRIPT_FILE}` exits with 1 while the fault shows, and with 0 once it is gone."
    test = ["## As a test", _code_block(script.test.strip(), "python")] if script.test else []
    return "\n\n".join([use, *test])


def _code_block(text: str, language: str = "text") -> str:
    """Fenced with more backticks than the text has in a row, so that it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def packed(bundle: Path) -> dict[str, Any]:
    """As plain data, for a remote worker to send with its report. The folder is removed."""
    files = {
        name: base64.b64encode((bundle / name).read_bytes()).decode() for name in files_in(bundle)
    }
    sent = {"folder": str(bundle), "meta": read_meta(bundle), "files": files}
    shutil.rmtree(bundle)
    return sent


def unpack(sent: dict[str, Any], parent: Path) -> Path:
    with _new_bundle(parent, sent["meta"]["title"], replace=True) as (folder, draft):
        for name, encoded in sent["files"].items():
            file, content = (draft / name).resolve(), base64.b64decode(encoded)
            if not file.is_relative_to(draft.resolve()):
                raise OSError(f"the worker sent a file from outside its bundle: {name}")
            if name == REPORT_FILE:
                there, here = (quoted(str(path)).encode() for path in (sent["folder"], folder))
                content = content.replace(there, here)
            if name != META_FILE:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        write_meta(draft, sent["meta"])
    return folder
