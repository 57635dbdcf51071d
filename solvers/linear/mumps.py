"""Sparse symmetric indefinite LDLᵀ with pivoting and inertia, by MUMPS."""

import ctypes
import weakref
from typing import Any

import numpy as np

from ..arrays import Floats, Ints
from ..native import bundled_library, mumps_lock

_VERSION = "5.8."
# These are the manual's values of JOB,
_INITIALISE, _FINISH, _ANALYSE, _FACTOR, _SOLVE = -1, -2, 1, 2, 3
# and its error codes in INFOG(1).
_OUT_OF_WORKSPACE, _SINGULAR = (-8, -9), (-6, -10)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Instance(ctypes.Structure):
    """DMUMPS_STRUC_C as far as its version number, followed by room for the rest."""

    _int, _long, _real, _pointer = ctypes.c_int32, ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
    _fields_ = (
        *_fields(_int, "sym par job comm_fortran"),
        ("icntl", _int * 60),
        ("keep", _int * 500),
        ("cntl", _real * 15),
        ("dkeep", _real * 230),
        ("keep8", _long * 150),
        *_fields(_int, "n nblk nz_alloc nz"),
        ("nnz", _long),
        *_fields(_pointer, "irn jcn a"),
        ("nz_loc", _int),
        ("nnz_loc", _long),
        *_fields(_pointer, "irn_loc jcn_loc a_loc"),
        ("nelt", _int),
        *_fields(_pointer, "eltptr eltvar a_elt blkptr blkvar perm_in sym_perm uns_perm colsca rowsca"),
        *_fields(_int, "colsca_from_mumps rowsca_from_mumps"),
        *_fields(
            _pointer, "colsca_loc rowsca_loc rowind colind pivots rhs redrhs rhs_sparse sol_loc rhs_loc"
        ),
        *_fields(_pointer, "rhsintr irhs_sparse irhs_ptr isol_loc irhs_loc glob2loc_rhs glob2loc_sol"),
        *_fields(_int, "nrhs lrhs lredrhs nz_rhs lsol_loc nloc_rhs lrhs_loc nsol_loc"),
        *_fields(_int, "schur_mloc schur_nloc schur_lld mblock nblock nprow npcol ld_rhsintr"),
        *_fields(_int * 80, "info infog"),
        *_fields(_real * 40, "rinfo rinfog"),
        ("deficiency", _int),
        *_fields(_pointer, "pivnul_list mapping singular_values"),
        ("size_schur", _int),
        *_fields(_pointer, "listvar_schur schur wk_user"),
        ("version_number", ctypes.c_char * 32),
        ("rest", ctypes.c_char * 16384),
    )


def _call(instance: _Instance, job: int) -> int:
    instance.job = job
    with mumps_lock:
        bundled_library("coinmumps").dmumps_c(ctypes.byref(instance))
    return int(instance.infog[0])


class Mumps:
    """One sparsity pattern, factored for changing values. Give one triangle; repeated entries add up."""

    def __init__(self, size: int, rows: Ints, columns: Ints, n_border: int = 0) -> None:
        """`n_border` more indices follow the `size` that are factored, and get their Schur complement."""
        self._size, self.n_border = size, n_border
        self._instance = instance = _Instance(sym=2, par=1, comm_fortran=-987654)
        _call(instance, _INITIALISE)
        if not instance.version_number.startswith(_VERSION.encode()):
            raise ImportError(f"graphopt needs MUMPS {_VERSION}x, which CasADi 3.8 ships, and found another")
        weakref.finalize(self, _call, instance, _FINISH)
        # By the manual's numbering: silence, the QAMD ordering, scaling anew at each factorisation,
        # an exact count of negative pivots, spare workspace, and detection of null pivots.
        for number, value in {1: 0, 2: 0, 3: 0, 4: 0, 7: 6, 8: 7, 13: 1, 14: 100, 24: 1}.items():
            instance.icntl[number - 1] = value
        instance.cntl[0] = 1e-6
        self._indices = np.array([rows, columns], np.int32) + 1
        instance.n, instance.nnz = size + n_border, len(rows)
        instance.irn, instance.jcn = (indices.ctypes.data for indices in self._indices)
        self._analysed = False
        #: The complement's lower triangle.
        self.schur = np.zeros((n_border, n_border))
        if n_border:
            self._border = np.arange(size, size + n_border, dtype=np.int32) + 1
            instance.icntl[18], instance.size_schur = 1, n_border
            instance.listvar_schur, instance.schur = self._border.ctypes.data, self.schur.ctypes.data

    @property
    def products(self) -> float:
        """The multiplications in the last factorisation."""
        return float(self._instance.rinfog[2]) / 2

    def factor(self, values: Floats) -> int | None:
        """The number of negative eigenvalues, or None if the matrix is singular."""
        if not np.isfinite(values).all():
            return None
        instance = self._instance
        self._values = np.ascontiguousarray(values, float)
        instance.a = self._values.ctypes.data
        if not self._analysed:
            if not self._check(_call(instance, _ANALYSE)):
                return None
            self._analysed = True
        while (code := _call(instance, _FACTOR)) in _OUT_OF_WORKSPACE and instance.icntl[13] < 1e8:
            instance.icntl[13] *= 2
        return int(instance.infog[11]) if self._check(code) and not instance.infog[27] else None

    def solve(self, rhs: Floats) -> Floats:
        """`rhs` is one vector, or a vector in each row."""
        instance = self._instance
        solution = np.zeros((rhs.size // self._size, instance.n))
        solution[:, : self._size] = rhs.reshape(-1, self._size)
        instance.rhs, instance.lrhs, instance.nrhs = solution.ctypes.data, instance.n, len(solution)
        self._check(_call(instance, _SOLVE))
        return np.ascontiguousarray(solution[:, : self._size]).reshape(rhs.shape)

    def pivot_more_carefully(self) -> bool:
        """Raise the pivot threshold for later factorisations, if it can go higher."""
        threshold = self._instance.cntl[0]
        self._instance.cntl[0] = min(0.1, threshold**0.5)
        return bool(threshold < 0.1)

    def _check(self, code: int) -> bool:
        if code < 0 and code not in _SINGULAR:
            raise RuntimeError(f"MUMPS failed with INFOG(1) = {code}, INFOG(2) = {self._instance.infog[1]}")
        return code >= 0
