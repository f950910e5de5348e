import sys

SUITE = """
import torch, onnxconform as oc
from onnxconform.graph.reading import opset_of

draws = []

def exporter(request):
    return oc.TorchScriptExporter()(request)

@oc.for_opsets(9, 11, 17)
class TestMine(oc.TestCase):
    exporter = exporter
    keep_initializers_as_inputs = True

    def test_settings(self):
        draws.append(torch.rand(1).item())
        assert len(set(draws)) == 1
        result = self.run_test(torch.nn.Linear(3, 2), torch.randn(1, 3), example_outputs=None)
        assert opset_of(result.model) == self.opset_version
        assert len(result.model.graph.input) == 3

    @oc.min_opset(11)
    @oc.max_opset(11)
    def test_image(self):
        result = self.run_test(torch.relu, batch_size=3, use_gpu=True, fixed_batch_size=True)
        assert result.outputs[0].shape == (3, 3, 224, 224)

    @oc.min_opset(17)
    def test_wrong(self):
        self.run_test(lambda x: x.roll(7, 0), torch.randn(3))
"""


def test_under_pytest(project):
    project.makepyfile(SUITE)
    result = project.runpytest_inprocess()
    result.assert_outcomes(passed=4, skipped=4, failed=1)
    result.stdout.fnmatch_lines(["FAILED*TestMine_opset17::test_wrong*"])


def test_under_unittest(pytester):
    pytester.makepyfile(test_mine=SUITE)
    result = pytester.run(sys.executable, "-m", "unittest", "test_mine")
    result.stderr.fnmatch_lines(["Ran 9 tests*", "FAILED (failures=1, skipped=4)"])
