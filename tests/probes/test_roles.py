"""Integers and masks vary, but stay what they are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxconform.core.sample import IntegerUses, Observation
from onnxconform.probes.classifier import roles_of


def usual_values(x, name="x", resized=None, uses=None, **others):
    """All that the probes would make of it, short of the search."""
    seen = Observation()
    seen.uses[name] = uses or IntegerUses()
    inputs = {name: np.asarray(x), **others}
    found = []
    for seed in range(5):
        role = roles_of(inputs, seen, np.random.default_rng(seed))[name]
        found += [make() for make in (role.first_variants() | role.variants([])).values()]
        if resized:
            shapes = {key: value.shape for key, value in inputs.items()} | resized
            found += [role.fresh(shapes), role.stretched(shapes)]
    assert any(not np.array_equal(each, x) for each in found)
    return found


@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_stays_sorted(direction):
    for x in usual_values([2, 5, 5, 9, 30][::direction], resized={"x": (12,)}):
        assert (np.diff(x) * direction >= 0).all()


def test_a_permutation_stays_one():
    for x in usual_values([[2, 0, 3, 1], [1, 3, 0, 2]], resized={"x": (3, 9)}):
        assert (np.sort(x) == np.arange(x.shape[1])).all()


def test_positions_go_on_counting():
    for x in usual_values([[3, 4, 5]], resized={"x": (2, 9)}):
        assert (np.diff(x) == 1).all()


def test_distinct_stays_distinct_unless_it_names_groups():
    assert all(len(set(x)) == len(x) for x in usual_values([7, 1, 12, 4]))
    grouped = usual_values([7, 1, 12, 4], uses=IntegerUses(names_groups=True))
    assert any(len(set(x)) < len(x) for x in grouped)


def test_ids_range_over_their_table_even_if_the_example_is_all_ones():
    ids = np.concatenate(usual_values(np.ones(9, int), uses=IntegerUses(rows_of_table=50)))
    assert 0 <= ids.min() < 10
    assert 40 < ids.max() < 50


def test_others_go_just_beyond_their_range_and_keep_their_sign_unless_they_are_divided():
    values = np.concatenate(usual_values([9, 4, 6, 6]))
    assert (values.min(), values.max()) == (3, 10)
    assert np.concatenate(usual_values([9, 0, 6, 6])).min() == 0
    assert np.concatenate(usual_values([9, 0, 6, 6], uses=IntegerUses(is_divided=True))).min() < 0


def test_the_longest_of_some_lengths_fills_its_axis():
    resized = {"x": (5,), "batch": (5, 20, 2)}
    for x in usual_values([6, 4, 1], resized=resized, batch=np.zeros((3, 6, 2))):
        assert x[0] == (6 if len(x) == 3 else 20)
        assert (np.diff(x) <= 0).all()
        assert x.min() >= 1


@pytest.mark.parametrize(
    ("example", "kept", "hidden"),
    [
        (np.ones((3, 6), int), 1, 0),
        (np.zeros((3, 6), bool), False, True),
        (np.ones((3, 6), np.float32), 1, 0),
        (np.float32([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, -np.inf]]), 0, -np.inf),
    ],
    ids=["ones", "inverted", "float", "additive"],
)
def test_a_mask_is_padded_on_either_side_and_never_hides_a_whole_row(example, kept, hidden):
    masks = usual_values(example, "mask", resized={"mask": (4, 9)})
    for mask in masks:
        assert mask.dtype == example.dtype
        assert np.isin(mask, [kept, hidden]).all()
        assert (mask == kept).any(1).all()
        assert (np.count_nonzero(np.diff(mask == kept), axis=1) <= 1).all()
    assert {end for mask in masks for end in (0, -1) if (mask[:, end] == hidden).any()} == {0, -1}


def test_a_causal_mask_stays_a_triangle():
    for mask in usual_values(np.tri(3, dtype=bool), resized={"x": (7, 7)}):
        assert (mask == np.tri(7, dtype=bool)).all()


@given(
    arrays.arrays(
        arrays.boolean_dtypes()
        | arrays.integer_dtypes(endianness="=")
        | arrays.unsigned_integer_dtypes(endianness="=")
        | arrays.floating_dtypes(endianness="=")
        | arrays.complex_number_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
    ),
    st.sampled_from(["x", "mask"]),
    st.builds(
        IntegerUses, st.none() | st.integers(1, 300), st.booleans(), st.booleans(), st.booleans()
    ),
    st.integers(1, 6),
)
def test_any_array_can_be_varied_and_keeps_its_shape(x, name, uses, size):
    seen = Observation()
    seen.uses[name] = uses
    role = roles_of({name: x}, seen, np.random.default_rng(0))[name]
    numbers = [0, -3, 0.5, 70000]
    variants = role.first_variants() | role.variants(numbers) | role.extremes(numbers)
    assert all(np.shape(make()) == x.shape for make in (variants | role.last_resorts()).values())
    shape = (size,) * x.ndim
    for resized in (role.fresh({name: shape}), role.stretched({name: shape})):
        assert (resized.shape, resized.dtype) == (shape, x.dtype)
