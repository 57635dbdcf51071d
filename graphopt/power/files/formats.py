"""Opens a MATLAB script or a MAT-file, and names the other formats that a user may try."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from ...errors import ModelError
from ...io.atomic import read_limited
from .matfile import MatFile, is_mat_file
from .matlab import Script
from .workspace import Workspace

#: In bytes. It is about three times the size of MATPOWER's largest case.
LARGEST_FILE = 64 * 2**20

_BY_PANDAPOWER = "Load it in pandapower, and save it with to_mpc"
_EXPORT = "Export it as a MATPOWER case"
_SAVE_AGAIN = "Save it again with the option -v7"
#: By a file's first bytes: its format, and what to do.
_BY_CONTENT = {
    b"MATLAB 7.3": ("a MAT-file of version 7.3, which is HDF5", _SAVE_AGAIN),
    b"# Created by Octave": ("in Octave's text format", _SAVE_AGAIN),
    b"Octave-1-": ("in Octave's binary format", _SAVE_AGAIN),
    b"\x1f\x8b": ("compressed with gzip", "Expand it"),
}
#: The same by a file's endings.
_BY_ENDING = {
    ".raw .rawx .sav": ("a PSS/E case", "Convert a RAW file with MATPOWER's psse2mpc"),
    ".cdf .cf": ("in the IEEE Common Data Format", "Convert it with MATPOWER's cdf2mpc"),
    ".epc": ("a PSLF case", _EXPORT),
    ".pwb .aux": ("a PowerWorld case", _EXPORT),
    ".pfd .dgs": ("a PowerFactory project", _EXPORT),
    ".xiidm .iidm .jiidm .biidm": ("a PowSyBl network", _EXPORT),
    ".dss": ("an OpenDSS circuit", _EXPORT),
    ".glm": ("a GridLAB-D model", _EXPORT),
    ".nc .h5 .hdf5": ("netCDF or HDF5, as PyPSA saves it", _EXPORT),
    ".uct .ucte": ("a UCTE-DEF case", _BY_PANDAPOWER),
    ".xml .rdf": ("XML, such as CIM or CGMES", _BY_PANDAPOWER),
    ".zip": ("a ZIP archive, such as CGMES", "Take a MATPOWER case out of it, or convert it with pandapower"),
    ".json": ("JSON, as pandapower and PowerModels save it", "Save it with to_mpc or export_matpower"),
    ".p .pkl .pickle": ("a pickle, as pandapower saves it", _BY_PANDAPOWER),
    ".xlsx .xls .ods": ("a spreadsheet", _EXPORT),
    ".csv": ("a CSV table", _EXPORT),
    ".py": (
        "a Python program, such as a PYPOWER case",
        "Save its case with scipy.io.savemat, under the name mpc",
    ),
}


@contextmanager
def opened(path: str | PathLike[str]) -> Iterator[Workspace]:
    """Give a file's variables. An error in the block gets the file's name, or else names its format."""
    content = read_limited(path, LARGEST_FILE)
    try:
        with np.errstate(all="ignore"):
            # Only a script's comments and names have other characters than ASCII.
            yield MatFile(content) if is_mat_file(content) else Script(content.decode("utf-8-sig", "replace"))
    except ModelError as error:
        if not is_mat_file(content) and (other := _other_format(Path(path), content)):
            name, advice = other
            raise ModelError(
                f"{path} is {name}. Only MATPOWER's .m and .mat files are read. {advice}"
            ) from None
        separator = ", " if str(error).startswith(("line", "row")) else " "
        raise ModelError(f"{path}{separator}{error}") from None


def _other_format(path: Path, content: bytes) -> tuple[str, str] | None:
    found = [other for start, other in _BY_CONTENT.items() if content.startswith(start)]
    found += [other for endings, other in _BY_ENDING.items() if path.suffix.lower() in endings.split()]
    if path.suffix.lower() == ".mat":
        found.append(("not a MAT-file of MATLAB 5 to 7", _SAVE_AGAIN))
    return next(iter(found), None)
