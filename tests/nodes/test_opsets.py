"""At which other opsets a case may run."""

import onnx
import pytest

from onnxconform.graph.reading import opset_of
from onnxconform.nodes import opsets
from onnxconform.nodes.opsets import NotAtThisOpset, at_opset, nearest_opset


@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("sin", 7),
        ("abs", 23),
        ("gemm_alpha", 13),
        ("quantizelinear", 13),
        ("scatternd_max", 18),
        ("maxpool_2d_default", 12),
        ("mod_mixed_sign_int32", 13),
        ("attention_4d", 25),
        ("ai_onnx_ml_binarizer", 20),
    ],
)
def test_a_case_moves_where_it_means_the_same(case, name, opset):
    before = case(name).model.SerializeToString()
    moved = at_opset(case(name), opset).model
    assert opset_of(moved) == opset
    assert moved.ir_version == onnx.helper.find_min_ir_version_for(moved.opset_import)
    assert moved.graph == case(name).model.graph
    assert case(name).model.SerializeToString() == before


@pytest.mark.parametrize(
    ("name", "opset", "why"),
    [
        ("gelu_default_1", 19, "there is no Gelu"),
        ("add_uint8", 13, "onnx.checker"),
        ("gemm_linear_rank3_bias", 23, "onnx.checker"),
        # The checker accepts each of the rest.
        ("softmax_default_axis", 12, "Softmax has changed at opset 13"),
        ("dft_opset19", 20, "DFT has changed at opset 20"),
        ("wrap_pad", 18, "Pad has changed at opset 19"),
        ("scatternd_max", 16, "ScatterND has changed at opset 18"),
        ("maxpool_2d_ceil_output_size_reduce_by_one", 21, "MaxPool has changed at opset 22"),
        ("cast_FLOAT_to_FLOAT8E4M3FNUZ", 23, "Cast has changed at opset 24"),
        ("mod_float32_mixed_sign_fmod_0", 23, "Mod has changed at opset 28"),
    ],
)
def test_and_nowhere_else(case, name, opset, why):
    with pytest.raises(NotAtThisOpset, match=why):
        at_opset(case(name), opset)


def test_the_nearest_opset_may_be_older_or_newer(case):
    names = (
        "abs",
        "sin",
        "wrap_pad",
        "dft_opset19",
        "cast_FLOAT_to_INT4",
        "rms_normalization_default_axis",
    )
    assert [nearest_opset(case(name), 20) for name in names] == [20, 20, 20, 19, 21, 23]


def test_each_listed_version_is_one_that_onnx_has_reworded():
    extended = {(name, n) for n, names in opsets._EXTENDED.items() for name in names.split()}
    assert extended.isdisjoint(opsets._CHANGED)
    for name, version in (*extended, *opsets._CHANGED):
        if version <= onnx.defs.onnx_opset_version():
            assert opsets._definition(name, version) != opsets._definition(name, version - 1)
