"""Exits with 1 while the fault shows, and with 0 once it is gone."""

import pathlib
import tempfile
import numpy as np
import onnx
import onnxruntime


HERE = pathlib.Path(__file__).resolve().parent


def tensors(folder, kind):
    files = sorted(folder.glob(f"{kind}_*.pb"), key=lambda file: int(file.stem[len(kind) + 1 :]))
    return [(x.name, onnx.numpy_helper.to_array(x)) for x in map(onnx.load_tensor, files)]


scratch = tempfile.TemporaryDirectory()
path = f"{scratch.name}/model.onnx"
folder = HERE
onnx_model = onnx.load(folder / "model.onnx")
data = folder / "test_data_set_0"
samples = [(dict(tensors(data, "input")), [x for _, x in tensors(data, "output")])]

weights = {weight.name for weight in onnx_model.graph.initializer}
declared = [value.name for value in onnx_model.graph.input]

providers = ['CPUExecutionProvider']
session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), providers=providers)
run = lambda feeds: session.run(None, feeds)

for inputs, expected in samples:
    feeds = {name: inputs[name] for name in declared if name not in weights}
    outputs = run(feeds)
    assert len(outputs) == len(expected), f"{len(outputs)} outputs, not {len(expected)}"
    bounds = [(0.001, 1e-05)]
    for got, wanted, (rtol, atol) in zip(map(np.asarray, outputs), expected, bounds):
        assert got.dtype == wanted.dtype, f"the dtype is {got.dtype}, not {wanted.dtype}"
        assert got.shape == wanted.shape, f"the shape is {got.shape}, not {wanted.shape}"
        if rtol or atol:
            np.testing.assert_allclose(got, wanted, rtol, atol)
        else:
            np.testing.assert_array_equal(got, wanted)
