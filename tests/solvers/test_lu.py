import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.solvers.linear.lu import FixedPivotLU, SparseRows


def dense(rows, columns, values, shape):
    matrices = np.zeros((len(values), *shape))
    np.add.at(matrices, (slice(None), rows, columns), values)
    return matrices


@settings(max_examples=25)
@given(st.integers(1, 25), st.integers(1, 20), st.integers(0, 10**6))
def test_solves_agree_with_dense_ones(size, count, seed):
    rng = np.random.default_rng(seed)
    # The large entries lie off the diagonal, and others repeat.
    rows = np.append(rng.integers(size, size=2 * size), np.arange(size))
    columns = np.append(rng.integers(size, size=2 * size), rng.permutation(size))
    values, fixed = rng.uniform(-1, 1, (count, 2 * size)), rng.choice([-9.0, 9.0], size)
    matrices = dense(rows, columns, np.hstack([values, np.tile(fixed, (count, 1))]), (size, size))
    lu = FixedPivotLU(rows, columns, np.append(values[0], fixed), size)
    factors, entries = lu.allocate(count), rng.permutation(count)[: 1 + count // 2]
    lu.factor(factors, entries, values[entries], fixed)
    inverses, sides = np.linalg.inv(matrices[entries]), rng.normal(size=(len(entries), size))
    assert np.allclose(lu.solve(factors, entries, sides), np.einsum("eij,ej->ei", inverses, sides))
    assert np.allclose(lu.solve(factors, entries, sides, True), np.einsum("eji,ej->ei", inverses, sides))

    rows, columns, values = (
        rng.integers(12, size=30),
        rng.integers(size, size=30),
        rng.normal(size=(count, 30)),
    )
    other, pattern = dense(rows, columns, values, (12, size))[entries], SparseRows.of(rows, columns, 12)
    assert np.allclose(pattern.times(values, entries, sides), np.einsum("eij,ej->ei", other, sides))
    chosen, wanted = (
        np.tile(np.append(rng.permutation(12)[:10], -1), (len(entries), 1)),
        np.arange(0, size, 2),
    )
    found = lu.divide_rows(factors, entries, pattern, values, chosen, wanted)
    assert np.allclose(found[:, :10], (other @ inverses)[:, chosen[0, :10]][..., wanted])
    assert not found[:, 10].any()


@pytest.mark.parametrize("sample", [[1.0, 0, 1, 0], [1.0, 2, 2, 4]])
def test_a_singular_sample_is_refused(sample):
    with pytest.raises(np.linalg.LinAlgError):
        FixedPivotLU(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array(sample), 2)
