import broken
import onnxruntime.backend
import pytest
from torch import nn, randn

import onnxconform as oc


@pytest.mark.parametrize("backend", ["reference", "onnxruntime.backend", onnxruntime.backend])
def test_tells_right_from_wrong(backend):
    options = {"exporter": "torchscript", "backend": backend, "keep_initializers_as_inputs": True}
    assert oc.check(nn.Linear(3, 2), randn(2, 3), **options).ok
    assert not oc.check(nn.Linear(3, 2), randn(2, 3), passes=[broken.negate], **options).ok


def test_a_backend_cannot_pass_by_writing_to_its_inputs():
    def zeroing(request):
        def run(feeds):
            feeds["x"][:] = 0
            return [feeds["x"]]

        return run

    assert not oc.check(lambda x: x * 1, randn(3), exporter="torchscript", backend=zeroing).ok


def test_entry_points_name_exporters_and_backends(tmp_path, monkeypatch):
    metadata = tmp_path / "mine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[onnxconform.exporters]\nsound = broken:sound\n"
        "[onnxconform.backends]\nno_tanh = broken:backend_with_sigmoid_for_tanh\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert oc.check(nn.Tanh(), randn(3), exporter="sound", backend="no_tanh").blame == "runtime"
