"""Digests of the code under test, by which a resumed run knows that it is still the same."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from onnxconform.core.introspection import is_users_code
from onnxconform.core.packages import imported_by

_CODE = (".py", ".dll", ".dylib", *importlib.machinery.EXTENSION_SUFFIXES)
# The rest of torch is too large to read, and goes by its version.
_ALWAYS = ("onnxconform", "onnxruntime", "onnxscript", "onnx_ir", "torch.onnx")


def source_digests(modules: Iterable[str]) -> dict[str, str]:
    """Of the whole packages of these, and of any code of the user's own that they import."""
    # pytest names a module after folders that need not be packages.
    own_names = {top if _places_of(top := name.partition(".")[0]) else name for name in modules}
    pending = [*_ALWAYS, *own_names - {"torch"}]
    digests: dict[str, str] = {}
    while pending:
        if (name := pending.pop()) not in digests and (files := _files_of(name)):
            digests[name] = digest_of_files(files)
            own = (file for file in files if file.suffix == ".py" and is_users_code(str(file)))
            imported = {each for file in own for each in imported_by(file)} - {"torch"}
            pending += filter(_is_the_users, imported)
    return dict(sorted(digests.items()))


def _files_of(name: str) -> list[Path]:
    """Nothing is imported for it. A package's modules count though they are imported later."""
    is_in_torch = name == "torch.onnx"
    places = [x / "onnx" for x in _places_of("torch")] if is_in_torch else _places_of(name)
    inside = (file for place in places if place.is_dir() for file in sorted(place.rglob("*")))
    code = (file for file in inside if file.name.endswith(_CODE) or ".so." in file.name)
    return [*(place for place in places if place.is_file()), *code]


def _places_of(name: str) -> list[Path]:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None and name.isidentifier() and name not in sys.modules:
        spec = importlib.util.find_spec(name)
    places = spec and (spec.submodule_search_locations or [spec.origin])
    return [Path(place) for place in places or () if place]


def _is_the_users(name: str) -> bool:
    return any(place.is_absolute() and is_users_code(str(place)) for place in _places_of(name))


def digest_of_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]
