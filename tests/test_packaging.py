import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_has_every_package():
    """An editable installation, as these tests have, would hide one that is left out."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (file.parent.relative_to(ROOT / "src") for file in ROOT.glob("src/**/__init__.py"))
    assert set(listed) == {".".join(each.parts) for each in folders} | {"onnxconform.model_defs"}
