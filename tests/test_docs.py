import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(project, code):
    if not re.search(r"^(def test_|class Test)", code, re.M):
        code += "\ndef test_has_run(): pass"
    project.makepyfile(test_example=code)
    selection = "not TestMine or test_round or test_take_along_dim or test_empty_index"
    result = project.runpytest_inprocess("--onnx-exporter=torchscript", "-k", selection)
    assert result.ret == 0
    assert result.parseoutcomes()["passed"]


def test_the_readme_shows_a_real_failure_and_its_fix(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "model.py").write_text(EXAMPLES[0].values[0])
    runpy.run_path(str(script))
    printed = capsys.readouterr().out.replace(f"{tmp_path}{os.sep}", "")
    shown = "".join(re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S))
    lines = [line for line in shown.splitlines() if not re.search("worst at|values differ", line)]
    assert set(lines) <= set(printed.splitlines())
    assert printed.startswith("mismatch (blame: optimizer)")
    assert (tmp_path / "entropy.onnx").exists()


def test_the_example_of_an_exporter_passes_the_awkward_cases(project):
    [code] = (each.values[0] for each in EXAMPLES if each.id == "exporters-0")
    project.makepyfile(mine=code)
    suite = ("--pyargs", "onnxconform.suite", "--onnx-exporter=mine:export")
    result = project.runpytest_subprocess(*suite, "-k", "test_python_argument or on_each_other")
    assert (result.ret, result.parseoutcomes()["passed"]) == (0, 4)


@pytest.mark.parametrize(
    "page", [*PAGES, *OTHER_PAGES], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings}


def test_the_index_links_every_page():
    index = ROOT / "docs" / "README.md"
    linked = re.findall(r"\]\(([\w-]+\.md)\)", index.read_text("utf-8"))
    assert {*linked, index.name} == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_list_of_silent_errors_is_in_step_with_the_baselines():
    generator = runpy.run_path(str(ROOT / "docs" / "silent_errors.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run docs/silent_errors.py"


def test_the_scoreboard_of_architectures_is_in_step_with_the_catalog_and_its_baseline():
    generator = runpy.run_path(str(ROOT / "docs" / "architectures.py"))
    written = generator["PAGE"].read_text("utf-8")
    assert generator["GENERATED"].search(written)
    assert written == generator["page"](), "run docs/architectures.py"


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^python .*tox$", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
