import pytest

from onnxconform.core.shell import quoted


@pytest.mark.parametrize(
    ("word", "on_windows", "elsewhere"),
    [
        ("--onnx-opset=20", "--onnx-opset=20", "--onnx-opset=20"),
        (r"C:\out\bundle", r"C:\out\bundle", r"'C:\out\bundle'"),
        ("test_a[b & c]", '"test_a[b & c]"', "'test_a[b & c]'"),
        ("it's $HOME", "'it''s $HOME'", """'it'"'"'s $HOME'"""),
    ],
)
def test_a_word_is_quoted_for_the_platforms_shell(word, on_windows, elsewhere):
    assert (quoted(word, "win32"), quoted(word, "darwin")) == (on_windows, elsewhere)
