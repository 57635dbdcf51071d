"""MAT-files of MATLAB 5 to 7, which SciPy reads.

SciPy trusts the sizes and the types that a file states. So each element is first expanded within a limit,
and checked against the bytes that are really there.
"""

import io
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError, mat_struct
from scipy.sparse import issparse

from ...errors import ModelError
from .workspace import Workspace

#: A small compressed file could else fill the memory.
MOST_EXPANDED_BYTES = 256 * 2**20
#: A case that names each of its buses has an array for each name.
MOST_ARRAYS = 500_000
#: SciPy allocates what an array states, before it reads the numbers.
MOST_NUMBERS = 30_000_000
#: Of arrays within arrays, which both SciPy and the check read by recursion.
_DEEPEST = 32
#: The format fixes this length.
_HEADER_BYTES = 128
#: The format's codes for the types of elements, and for the classes of arrays.
_ARRAY, _COMPRESSED = 14, 15
_PLAIN_TYPES = frozenset([*range(1, 8), 9, 12, 13, 16, 17, 18])
_CELL, _STRUCT, _OBJECT, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 5, 16, 17
#: A bit among an array's flags.
_IS_COMPLEX = 0x800


def is_mat_file(content: bytes) -> bool:
    """Return whether the header ends with the version and the mark of the byte order."""
    return content[_HEADER_BYTES - 4 : _HEADER_BYTES] in (b"\x00\x01IM", b"\x01\x00MI")


class MatFile(Workspace):
    """Its outputs are its structs, or else all of its variables."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        try:
            expanded = _Checker(content).expanded()
            # SciPy only warns of a variable that it cannot read.
            with warnings.catch_warnings(action="error"):
                variables = loadmat(io.BytesIO(expanded), struct_as_record=False)
        except ModelError:
            raise
        except (MatReadError, OSError, ValueError, TypeError, LookupError, ArithmeticError, Warning) as error:
            raise ModelError(f"is a damaged MAT-file: {error}") from None
        names = [name for name in variables if not name.startswith("__")]
        for name in names:
            self._add(name, variables[name])
        self.outputs = [name for name in names if _is_struct(variables[name])] or names

    def _add(self, name: str, value: Any) -> None:
        if _is_struct(value):
            for field, part in vars(value.item()).items():
                if not field.startswith("_"):
                    self._add(f"{name}.{field}", part)
        elif issparse(value):
            # No sparse matrix is used, so it only matters whether one holds anything.
            self.values[name] = "sparse" if value.count_nonzero() else ""
        elif not isinstance(value, np.ndarray) or value.dtype.kind == "U":
            self.values[name] = "".join(map(str, np.ravel(value)))
        elif value.dtype.kind not in "biufc" or value.ndim != 2:
            self.values[name] = "cells" if value.size else ""
        elif value.imag.any():
            self.failures[name] = ModelError(f"has complex numbers in {name}")
        else:
            self.values[name] = value.real.astype(float)


def _is_struct(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and isinstance(value.item(), mat_struct)


class _Checker:
    """It raises `ValueError` where a file is damaged."""

    def __init__(self, content: bytes) -> None:
        self._content = memoryview(content)
        self._order = "<" if content[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">"
        self._n_arrays = self._n_numbers = 0

    def expanded(self) -> bytes:
        """Return the same file with no compression."""
        parts, room = [bytes(self._content[:_HEADER_BYTES])], MOST_EXPANDED_BYTES
        for kind, body in self._elements(self._content[_HEADER_BYTES:]):
            if kind == _COMPRESSED:
                stream = zlib.decompressobj()
                try:
                    element = stream.decompress(body, room + 1)
                except zlib.error as error:
                    raise ValueError(error) from None
                if (room := room - len(element)) < 0:
                    raise ModelError(f"expands to more than the limit of {MOST_EXPANDED_BYTES // 2**20} MiB")
                kind, body = next(self._elements(memoryview(element)), (0, body))
            if kind != _ARRAY:
                raise ValueError("a variable is not an array")
            self._check_array(body, 0)
            parts += [struct.pack(f"{self._order}II", kind, len(body)), bytes(body)]
        return b"".join(parts)

    def _elements(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Yield the type and the content of each."""
        at = 0
        while at < len(data):
            if at + 8 > len(data):
                raise ValueError("it is cut short")
            kind, size = struct.unpack_from(f"{self._order}II", data, at)
            if kind >> 16:
                # Up to four bytes of content are packed into the tag.
                kind, size, start, end = kind & 0xFFFF, kind >> 16, at + 4, at + 8
            else:
                start = at + 8
                end = start + size + (0 if kind == _COMPRESSED else -size % 8)
            if start + size > min(end, len(data)):
                raise ValueError("it is cut short")
            yield kind, data[start : start + size]
            at = end

    def _check_array(self, body: memoryview, depth: int) -> None:
        self._n_arrays += 1
        if self._n_arrays > MOST_ARRAYS or depth > _DEEPEST:
            raise ModelError(f"has more than the limit of {MOST_ARRAYS:,} arrays, or of {_DEEPEST} levels")
        plain, n_members = list[memoryview](), 0
        for kind, part in self._elements(body):
            if kind == _ARRAY:
                self._check_array(part, depth + 1)
                n_members += 1
            elif kind in _PLAIN_TYPES and not n_members and len(plain) < 8:
                plain.append(part)
            else:
                raise ValueError("an element is out of place")
        if len(body) and (len(plain), n_members) != self._expected_counts(plain):
            raise ValueError("an array does not hold what it states")

    def _expected_counts(self, plain: list[memoryview]) -> tuple[int, int]:
        """Return how many plain elements and inner arrays an array must have, by what it states."""
        if len(plain[0]) != 8:
            raise ValueError("an array has no flags")
        flags = self._integers(plain[0])[0]
        array_class, is_complex = flags & 0xFF, bool(flags & _IS_COMPLEX)
        if array_class == _OPAQUE:
            return 4, 1
        shape = self._integers(plain[1])
        size = math.prod(max(side, 1) for side in shape)
        self._n_numbers += max(shape) if array_class == _SPARSE else size
        if self._n_numbers > MOST_NUMBERS:
            raise ModelError(f"has more than the limit of {MOST_NUMBERS:,} numbers")
        if array_class == _FUNCTION:
            return 3, 1
        if array_class == _CELL:
            return 3, math.prod(shape)
        if array_class in (_STRUCT, _OBJECT):
            n_fields = len(plain[-1]) // self._integers(plain[-2])[0]
            # A struct with no fields still takes an object for each of its entries.
            self._n_arrays += 0 if n_fields else size
            if self._n_arrays > MOST_ARRAYS:
                raise ModelError(f"has more than the limit of {MOST_ARRAYS:,} arrays")
            return 5 + (array_class == _OBJECT), math.prod(shape) * n_fields
        if not 4 <= array_class < _FUNCTION:
            raise ValueError("an array is of no known class")
        return (6 if array_class == _SPARSE else 4) + is_complex, 0

    def _integers(self, data: memoryview) -> list[int]:
        """Return the first few, which are all that a valid file has."""
        return list(map(int, np.frombuffer(data[:256], f"{self._order}u4")))
