"""A corpus has no reference to ask, so it stores which elements of a probe are undefined."""

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.sample import Sample
from onnxconform.testdata.layout import read_arrays, write_arrays
from onnxconform.testdata.samples import FURTHER_FILE, read_samples, write_samples

HIDDEN = np.array([[False, False, False], [True, False, False]])


def stored(folder):
    outputs = [Output("out", np.zeros((2, 3, 4), np.float32)), Output("n", np.zeros(5, np.int64))]
    undefined = {0: np.repeat(HIDDEN[..., None], 4, -1)}
    sample = Sample("a probe", {"mask": ~HIDDEN}, outputs, generated=True, undefined=undefined)
    return write_samples(folder, [sample]), undefined[0]


def test_they_are_read_back(tmp_path):
    about, undefined = stored(tmp_path)
    [sample] = read_samples(tmp_path, about, [])
    np.testing.assert_equal(sample.undefined, {0: undefined})


def test_the_padding_that_0_2_stored_stands_for_them(tmp_path):
    about, undefined = stored(tmp_path)
    arrays = read_arrays(tmp_path / FURTHER_FILE)
    del arrays["0/undefined/0"]
    write_arrays(tmp_path / FURTHER_FILE, arrays | {"0/padding/0": HIDDEN})
    [sample] = read_samples(tmp_path, about, [])
    np.testing.assert_equal(sample.undefined, {0: undefined, 1: np.zeros(5, bool)})
