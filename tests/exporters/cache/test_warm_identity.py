import os
import subprocess
import sys
from pathlib import Path

import pytest
from old_torch import ON_TORCH_29

SAMPLE = (
    "test_folds_arithmetic or test_index_put_accumulates_duplicates or test_default_state"
    " or test_bounds_from_another_input or test_custom_operator_with_translation"
    " or test_dynamic_sequence_length or test_state_built_in_forward"
    " or gru-one_layer-bidirectional-no_state-padded-no_dropout"
)


@pytest.mark.parametrize(
    ("selection", "at_least"),
    [
        # torch 2.9 exports no RNN with a dynamic length.
        pytest.param(SAMPLE, 15 if ON_TORCH_29 else 17, id="sample"),
        pytest.param("", 1200, id="all", marks=pytest.mark.extended),
    ],
)
def test_warm_and_cold_exports_of_the_suite_are_identical(tmp_path, selection, at_least):
    log = tmp_path / "log"
    command = ["run", "--cold", "--exporter=both_ways:BothWays", "--timeout=900", "-k", selection]
    subprocess.run(
        [sys.executable, "-m", "onnxconform", *command, *(["-n1"] if selection else [])],
        env=os.environ | {"BOTH_WAYS_LOG": str(log)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    findings = [line.split("\t") for line in log.read_text().splitlines()]
    others = [": ".join(found) for found in findings if found[0] != "identical"]
    assert not others, "\n".join(others)
    cases = {case for _, case in findings}
    print(f"{len(findings)} exports of {len(cases)} cases are identical")
    assert len(cases) >= at_least


def digests(log, *options):
    """By test, those of the models that it exports."""
    subprocess.run(
        [sys.executable, "-m", "onnxconform", "run", "--pass=both_ways:log_digest", *options],
        # onnxscript numbers the values of a loop in the order of a set.
        env=os.environ | {"BOTH_WAYS_LOG": str(log), "PYTHONHASHSEED": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    found = {}
    for test, digest in (line.split("\t") for line in log.read_text().splitlines()):
        found.setdefault(test, []).append(digest)
    return found


MATRIX_SAMPLE = (
    "test_rms_norm or test_bounds_from_another_input or test_default_state and gru"
    " or test_activation[ and gelu"
)


@pytest.mark.parametrize(
    ("selection", "other_way", "at_least"),
    [
        pytest.param(
            ["--opset=18,20,23", "-n1", "-k", MATRIX_SAMPLE],
            ["--exporter=dynamo", "--cold"],
            24,
            id="sample",
        ),
        # Cold, this would take hours. The test above ties warm exports to cold ones.
        pytest.param(
            ["--opset=18-23", "--shard=1/11"],
            ["--exporter=both_ways:Unshared"],
            1200,
            id="more",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_a_shared_capture_gives_each_target_its_own_graph(tmp_path, selection, other_way, at_least):
    options = ["--initializers=both", *selection]
    shared = digests(tmp_path / "shared", "--exporter=dynamo", *options)
    assert shared == digests(tmp_path / "alone", *other_way, *options)
    print(f"{len(shared)} tests export the same")
    assert len(shared) >= at_least
