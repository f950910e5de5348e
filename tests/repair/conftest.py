import pytest


@pytest.fixture(autouse=True)
def _in_a_folder_for_model_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
