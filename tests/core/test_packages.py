import sys

import onnxruntime.backend
import pytest
import rich.text

from onnxconform.core.loading import load_object
from onnxconform.core.packages import packages_behind


@pytest.mark.parametrize(
    ("thing", "packages"), [(rich.text.Text, ["rich"]), (onnxruntime.backend, []), (len, [])]
)
def test_installed_code_is_its_own_package(thing, packages):
    assert packages_behind(thing) == packages


def test_glue_stands_for_what_it_imports_even_inside_a_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "import json, numpy, tomlkit\n__version__ = '3'\ndef load(request): import markdown_it"
    (tmp_path / "some_glue.py").write_text(source)
    load = load_object(f"{tmp_path / 'some_glue.py'}:load")
    assert packages_behind(load) == ["some_glue", "markdown-it-py", "tomlkit"]
