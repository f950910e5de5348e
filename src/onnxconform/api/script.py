"""A bundle's `repro.py` as it is put together, with the files that it reads."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from onnxconform.core.errors import UsageError
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.pickling import Pickler
from onnxconform.results import scripts
from onnxconform.results.bundle import Attachments

_PURPOSE = '"""Exits with 1 while the fault shows, and with 0 once it is gone."""'


@dataclass
class Script:
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    _folders: list[str | None] = field(default_factory=list)
    _names: list[str] = field(default_factory=list)
    _files: dict[str, bytes] = field(default_factory=dict)

    def name(self, variable: str, spec: object, found: object) -> str:
        """Define a variable for a user's exporter, pass or backend, which `spec` stands for.

        It is imported if it can be, so that the script sees it once it is mended.
        """
        if reference := _reference(spec, found):
            self._folders.append(scripts.search_folder(reference.rpartition(":")[0] or reference))
            value = scripts.importing(reference)
        else:
            value = self.pickled(variable, found, Pickler())
        self._names.append(f"{variable} = {value}")
        return variable

    def pickled(self, name: str, value: object, pickler: Pickler) -> str:
        """An expression that loads it from a file of the bundle."""
        self._files[f"{name}.pickle"] = pickler.dumps(value)
        self._folders += map(scripts.search_folder, pickler.module_files)
        return f'pickle.loads((HERE / "{name}.pickle").read_bytes())'

    def finished(self, verdict: Verdict, timeout: float | None) -> Attachments:
        steps = "\n\n".join(self.steps)
        if verdict in (Verdict.CRASH, Verdict.TIMEOUT):
            # The script has its imports to do within the limit.
            limit = (timeout or 0) + scripts.SECONDS_FOR_A_HANG / 2
            steps = scripts.in_a_process_of_its_own(steps, limit)
        paths = (f"sys.path.append({each!r})" for each in dict.fromkeys(self._folders) if each)
        settings = ["HERE = pathlib.Path(__file__).resolve().parent", *paths, *self._names]
        body = "\n\n\n".join(["\n".join(settings), *self.definitions, steps])
        imports = "\n".join(sorted(set(self.imports)))
        parts = (_PURPOSE, scripts.standard_imports(body), imports, body)
        return Attachments("\n\n".join(filter(None, parts)) + "\n", files=self._files)


def _reference(spec: object, found: object) -> str | None:
    """As `module:attr`, if importing that gives this very object."""
    for reference in (name_of(spec), name_of(found)):
        source = reference.rpartition(":")[0] or reference
        if source.endswith(".py") or (source in sys.modules and source != "__main__"):
            try:
                if load_object(reference) is found:
                    return reference
            except UsageError:  # A lambda or a nested function, which is pickled instead.
                continue
    return None
