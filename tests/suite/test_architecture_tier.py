"""How the architectures are selected, run and recorded. A stand-in takes transformers' place."""

import importlib.machinery
import importlib.util
import json
import shlex
import sys
import tomllib
from types import SimpleNamespace

import pytest
from torch import nn

from onnxconform.baselines.entries import Baseline
from onnxconform.cli import main
from onnxconform.core.packages import version_of
from onnxconform.suite.architectures.architecture import Family, Task
from onnxconform.suite.architectures.catalog import CATALOG, for_tasks

RUN = ("run", "--architectures", "--exporter=torchscript", "--no-isolation")
LLAMA = "TestArchitectures::test_forward[llama]"


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.words = nn.Embedding(config["vocab_size"], config["hidden_size"])

    def forward(self, input_ids, attention_mask, use_cache=True):
        assert not use_cache
        assert not self.training
        return self.words(input_ids) * attention_mask[..., None]


@pytest.fixture
def install(project, monkeypatch):
    """A transformers that has only llama, in the version that it is called with."""
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("transformers", None))
    module.CONFIG_MAPPING = {"llama"}
    module.AutoConfig = SimpleNamespace(for_model=lambda model_type, **config: config)
    module.AutoModelForCausalLM = SimpleNamespace(from_config=Decoder)
    monkeypatch.setitem(sys.modules, "transformers", module)
    metadata = project.mkdir("transformers-0.dist-info") / "METADATA"
    monkeypatch.syspath_prepend(project.path)

    def in_version(version):
        metadata.write_text(f"Name: transformers\nVersion: {version}\n")
        version_of.cache_clear()

    in_version("5.0.1")
    yield in_version
    version_of.cache_clear()


def results_in(path):
    header, *lines = map(json.loads, path.read_text().splitlines())
    return header, {line["case"]: line for line in lines}


def test_the_catalog_is_broad_and_each_row_is_a_case(shipped_cases):
    cases = {case for case in shipped_cases if case.startswith("TestArchitectures::test_forward[")}
    assert cases == {f"TestArchitectures::test_forward[{row.model_type}]" for row in CATALOG}
    assert len(cases) == len(CATALOG) >= 44
    assert {row.family for row in CATALOG} == set(Family)


def test_the_text_generators_can_be_selected():
    chosen = {row.model_type for row in for_tasks(Task.CAUSAL_LM, Task.SEQ2SEQ_LM)}
    assert {"llama", "mistral", "mixtral", "t5"} <= chosen
    assert not {"bert", "modernbert", "whisper"} & chosen


def test_each_example_has_padding_and_a_dynamic_batch():
    for row in CATALOG:
        for name, tensor in row.example().items():
            assert 0 in row.dynamic_axes[name]
            assert not name.endswith("mask") or tensor.unique().tolist() == [0, 1]


@pytest.mark.parametrize("module", ["", ".test_architectures"])
def test_they_are_not_collected_unless_asked_for(project, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "transformers", None)
    arguments = ("--pyargs", f"onnxconform.suite.architectures{module}", "--collect-only")
    assert project.runpytest_inprocess(*arguments).ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_without_transformers_one_line_says_what_to_install(project, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    advice = "the architectures need transformers: pip install onnxconform[transformers]"
    assert main(["run", "--architectures"]) == 2
    assert capsys.readouterr() == ("", f"onnxconform: {advice}\n")
    result = project.runpytest_inprocess("--pyargs", "onnxconform.suite", "--onnx-architectures")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.str().strip() == f"ERROR: {advice}"


@pytest.mark.parametrize(
    ("flags", "packages"),
    [
        ("", [""]),
        ("--architectures", [".architectures"]),
        ("--architectures --sweep", [".sweep", ".architectures"]),
    ],
)
def test_the_command_runs_only_the_tiers_that_it_is_given(install, monkeypatch, flags, packages):
    command = []
    monkeypatch.setattr(
        pytest, "main", lambda given, _: command.extend(given) or pytest.ExitCode.OK
    )
    assert main(["run", *flags.split()]) == 0
    named = [word for word in command if word.startswith("onnxconform.suite")]
    assert named == [f"onnxconform.suite{package}" for package in packages]


def test_shards_cover_the_catalog_and_what_transformers_lacks_is_skipped(project, install, capsys):
    found = {}
    for shard in (1, 2):
        share = ["-k", "test_forward", f"--shard={shard}/2", f"--results=results/{shard}.jsonl"]
        assert main([*RUN, *share]) == 0
        found |= results_in(project.path / "results" / f"{shard}.jsonl")[1]
    assert len(found) >= len(CATALOG)
    assert found[LLAMA]["verdict"] == "pass"
    lacking = found["TestArchitectures::test_forward[bert]"]
    assert (lacking["verdict"], lacking["message"]) == ("skipped", "transformers 5.0.1 has no bert")
    capsys.readouterr()
    assert main(["report", "results"]) == 0
    assert "transformers 5.0.1" in capsys.readouterr().out


def test_a_failure_is_repeated_and_recorded_with_the_version_of_transformers(project, install):
    wrong = (*RUN, "-k", LLAMA, "--pass=broken:negate")
    assert main([*wrong, "--results=r.jsonl"]) == 1
    _, *repeat = shlex.split(results_in(project.path / "r.jsonl")[1][LLAMA]["repeat"])
    project.runpytest_inprocess(*repeat, "--onnx-no-isolation").assert_outcomes(failed=1)
    assert main([*wrong, "--record=known.toml"]) == 0
    assert main([*wrong, "--baseline=known.toml"]) == 0
    known = project.path / "known.toml"
    [versions] = tomllib.loads(known.read_text())["recorded_with"]
    assert versions["transformers"] == "5.0.1"
    assert Baseline.read(known).is_current
    install("5.0.2")
    assert not Baseline.read(known).is_current


def test_a_run_is_not_resumed_with_another_transformers(install, capsys):
    resumed = [*RUN, "-k", LLAMA, "--results=r.jsonl", "--resume"]
    assert main(resumed) == main(resumed) == 0
    install("5.0.2")
    assert main(resumed) == 2
    assert "made with transformers 5.0.1" in capsys.readouterr().err
