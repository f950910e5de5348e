import pytest

from onnxconform.core.introspection import is_users_code


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        (".local/lib/python3.11/site-packages/sympy/core/cache.py", False),
        ("other/lib/python3/dist-packages/sympy/core/cache.py", False),
        ("my-site-packages/model.py", True),
    ],
)
def test_a_package_of_another_environment_is_not_the_users(file, is_users, tmp_path):
    assert is_users_code(str(tmp_path / file)) == is_users
