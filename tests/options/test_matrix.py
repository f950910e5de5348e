import json

import pytest

TS = "--onnx-exporter=torchscript"


def targets(project, *options, test="def test_a(conform): pass"):
    project.makepyfile(test)
    result = project.runpytest_inprocess("--collect-only", "-q", *options)
    return [line.partition("[")[2][:-1] for line in result.outlines if "::" in line]


def test_by_default_both_exporters_at_their_default_opset(project):
    assert targets(project) == ["torchscript-opset20", "dynamo-opset20"]


def test_options_multiply(project):
    options = ("--onnx-opset=9,17", "--onnx-initializers=both", "--onnx-backend=reference")
    assert targets(project, *options) == [
        f"{exporter}-opset{opset}{style}@reference"
        for exporter, opset in (("torchscript", 9), ("torchscript", 17), ("dynamo", 17))
        for style in ("", "-inputs")
    ]


def test_ini_keys_yield_to_the_command_line(project):
    project.makeini("[pytest]\nonnx_exporter = dynamo\nonnx_opset = all")
    assert sorted(targets(project)) == [f"dynamo-opset{opset}" for opset in range(17, 26)]
    assert targets(project, "--onnx-opset", "18") == ["dynamo-opset18"]


def test_a_class_sets_its_own_exporter_and_opsets(project):
    test = """
        import onnxconform as oc
        class Mine(oc.TorchScriptExporter): pass
        class TestMine:
            exporter = Mine
            opsets = (11, 12, 21)
            def test_a(self, conform): pass
    """
    assert targets(project, test=test) == ["Mine-opset11", "Mine-opset12"]
    assert targets(project, "--onnx-opset=12-14", test=test) == ["Mine-opset12"]


def test_the_header_says_what_is_left_out(project):
    project.makepyfile("def test_a(conform): pass")
    result = project.runpytest_inprocess("--onnx-opset=13,18")
    result.stdout.fnmatch_lines(["onnxconform: dynamo at opset 18 (left out, *: 13)"])


def test_a_class_with_nothing_to_run_is_not_green(project):
    project.makepyfile("class TestMine:\n opsets = (5,)\n def test_a(self, conform): pass")
    result = project.runpytest_inprocess()
    assert result.ret == 2
    result.stdout.fnmatch_lines(["*no exporter has opset 5*"])
    project.makepyfile("class TestMine:\n opsets = (17,)\n def test_a(self, conform): pass")
    result = project.runpytest_inprocess("--onnx-opset=18")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*leave no case to run*"])


def test_results_name_the_case_and_the_target_apart(project):
    project.makepyfile(
        test_mine="""
        import pytest, torch, onnxconform as oc
        from onnxconform import suite

        class TestMine(suite.TestIndexing):
            @oc.min_opset(10)
            @pytest.mark.parametrize("shift", [1, 7])
            def test_roll(self, conform, shift):
                conform(lambda x: x.roll(shift, 0), torch.randn(3))

        def test_graph(conform):
            oc.graph.assert_lacks(conform.export(torch.relu, torch.ones(1)), "Relu")
        """
    )
    selection = "test_roll or test_graph or (test_slice and open_stop)"
    result = project.runpytest_inprocess(
        TS, "--onnx-opset=9,10", "--onnx-results=r.jsonl", "-v", "-k", selection
    )
    result.assert_outcomes(passed=3, failed=3, skipped=2)
    result.stdout.fnmatch_lines(
        ["torchscript-opset10 *| TestIndexing *| 1 *", "*test_mine::TestMine *| 1 *1 mismatch"]
    )
    header, *lines = map(json.loads, (project.path / "r.jsonl").read_text().splitlines())
    assert header.keys() == {
        "format",
        "versions",
        "platform",
        "command",
        "plan",
        "sources",
        "translates",
    }
    assert {(line["case"], line["verdict"]) for line in lines if line["opset"] == 10} == {
        ("TestIndexing::test_slice[open_stop]", "pass"),
        ("test_mine::TestMine::test_roll[1]", "pass"),
        ("test_mine::TestMine::test_roll[7]", "mismatch"),
        ("test_mine::test_graph", "wrong_structure"),
    }
    skipped = next(line for line in lines if line["verdict"] == "skipped")
    assert skipped | {"case": ""} == {
        "case": "",
        "exporter": "torchscript",
        "passes": [],
        "opset": 9,
        "initializers": "constants",
        "backend": "onnxruntime",
        "provider": "cpu",
        "verdict": "skipped",
        "blame": None,
        "known": False,
        "seconds": 0,
        "message": "needs opset 10 or later",
    }


def test_a_case_is_seeded_from_its_id_alone(project):
    project.makepyfile("""
        import random, numpy, torch
        def draw(): return random.random(), numpy.random.rand(), torch.rand(1).item()
        draws = []
        def test_a(conform): draws.append(draw())
        def test_b(conform): assert draws[0] == draws[1] != draw()
    """)
    project.runpytest_inprocess().assert_outcomes(skipped=4)  # For they check no model.


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_one_export_serves_every_backend(project, workers):
    project.makepyfile(
        counting="""
        import onnxconform as oc
        def export(request):
            print(request.opset_version, file=open("exports", "a"))
            return oc.TorchScriptExporter()(request)
        """,
        test_mine="""
        import pytest, torch
        @pytest.mark.parametrize("size", [1, 2, 3])
        def test_a(conform, size):
            class Local(torch.nn.Linear):
                def forward(self, x): return super().forward(x) * size
            conform(Local(size, 2), torch.randn(size), isolate=size == 3)
        """,
    )
    options = ("--onnx-exporter=counting:export", "--onnx-backend=onnxruntime,reference")
    project.runpytest_inprocess(*options, workers).assert_outcomes(passed=6)
    assert (project.path / "exports").read_text().split() == ["20"] * 3


@pytest.mark.parametrize(
    "call",
    [
        "conform(torch.relu if first else torch.abs, torch.ones(3))",
        "conform(lambda x: x.clamp(min=0 if first else -1), torch.ones(3))",
        "conform(torch.nn.LeakyReLU(0.1 if first else 0.2), torch.ones(3))",
        "conform(torch.exp, torch.ones(3, 2), dynamic_axes={'input_0': [0 if first else 1]})",
        "conform(torch.exp, torch.ones(3), output_names=['a' if first else 'b'])",
        "SLOPE[:] = [0.1 if first else 0.2]; conform(leaky, torch.ones(3), isolate=False)",
    ],
)
def test_but_only_identical_requests_share_one(project, call):
    project.makepyfile(f"""
        import torch
        SLOPE = []
        def leaky(x): return torch.where(x > 0, x, x * SLOPE[0])
        def test_a(conform):
            first = conform.target.backend == "onnxruntime"
            {call}
    """)
    result = project.runpytest_inprocess(TS, "--onnx-backend=onnxruntime,reference")
    result.assert_outcomes(passed=2)
    assert "a shared export gave" not in result.stdout.str()


def test_a_conftest_that_the_isolated_process_cannot_import_is_noted(project):
    project.makeconftest("""
        import os
        assert os.environ.setdefault("FIRST_PID", str(os.getpid())) == str(os.getpid()), "once only"
        def pytest_unconfigure(): del os.environ["FIRST_PID"]
    """)
    project.makepyfile("import torch\ndef test_a(conform): conform(torch.exp, torch.ones(1))")
    project.runpytest_inprocess(TS, "--onnx-results=r.jsonl").assert_outcomes(passed=1)
    message = json.loads((project.path / "r.jsonl").read_text().splitlines()[1])["message"]
    assert "conftest.py: AssertionError: once only" in message


def test_a_mistake_in_a_call_is_not_buried_under_our_frames(project):
    project.makepyfile("""
        import torch
        def test_a(conform):
            conform(lambda x: x + 1, torch.ones(2), dynamic_axes={"y": [0]})
    """)
    result = project.runpytest_inprocess(TS)
    result.stdout.fnmatch_lines(["E *UsageError: unknown dynamic_axes key 'y'*"])
    result.stdout.no_fnmatch_line("*onnxconform/api/*")
