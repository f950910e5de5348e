import torch

from onnxconform import suite


class TestStatic(suite.TestConvolution, suite.TestIndexing, suite.TestOrdering):
    """Topics of the suite. pyproject.toml names the exporter, for these and all other tests."""


def test_the_demo_classifier(conform):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Softmax(1))
    conform(model, torch.randn(1, 3, 8, 8))
