"""onnxruntime's own quantizers and converter, and the metrics worked out without onnxconform."""

import functools

import numpy as np
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

# Weights have 7 bits, since on a processor without VNNI onnxruntime saturates on 8-bit products.
to_int8 = functools.partial(quantization.quantize_dynamic, reduce_range=True)
to_float16 = convert_float_to_float16


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def calibrated_on(feeds, **options):
    reader = Calibration(feeds)
    return functools.partial(
        quantization.quantize_static, calibration_data_reader=reader, reduce_range=True, **options
    )


def run(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    halves = {value.name for value in session.get_inputs() if "float16" in value.type}
    for each in feeds:
        cast = {name: x.astype(np.float16) if name in halves else x for name, x in each.items()}
        yield session.run(None, cast)


def metrics_by_hand(expected, actual):
    """Of two lists of arrays with rows of one length."""
    expected, actual = (np.concatenate(each).astype(np.float64) for each in (expected, actual))
    norm = np.linalg.norm
    return {
        "max_abs": np.abs(actual - expected).max(),
        "cosine": (expected * actual).sum() / norm(expected) / norm(actual),
        "sqnr_db": 20 * np.log10(norm(expected) / norm(actual - expected)),
        "top1": (expected.argmax(-1) == actual.argmax(-1)).mean(),
    }
