"""`graphopt export`."""

from pathlib import Path

from ..control.policy.export.assurance import assurance, status_of
from ..control.policy.export.c import c_files
from ..control.policy.export.onnx import onnx_model
from ..errors import ModelError
from ..io.results import save
from ..solvers import rank
from .output import STYLES, console, print_json, stdout_kept_for
from .problems import load_controller, load_problem


def run(
    file: Path,
    problem: str | None,
    kind: str,
    folder: Path,
    name: str,
    precision: str,
    allow_violated: bool,
    as_json: bool,
) -> None:
    """Write a controller in another form, and print what was proved of it.

    Args:
        file: A controller.json, or an ONNX network.
        problem: What names an ONNX network's signals, as `load_problem` takes it.
        kind: "c", "onnx" or "json".
    """
    with stdout_kept_for(as_json):
        controller = load_controller(file, None if problem is None else load_problem(problem)[1])
    if kind == "c":
        contents = c_files(controller, name, allow_violated, precision)
    elif precision != "double":
        raise ModelError("--precision single is for --format c. The others are in double precision")
    elif kind == "json":
        contents = {f"{name}.json": controller.to_json()}
    else:
        contents = {f"{name}.onnx": onnx_model(controller, allow_violated)}
    files = {folder / file_name: content for file_name, content in contents.items()}
    if any(path.exists() and path.samefile(file) for path in files):
        raise ModelError(f"The export would replace {file}. Give another --name or --out")
    if rank() == 0:
        save(files)
    status, statement = status_of(controller, precision), assurance(controller, precision)
    if as_json:
        said = {"precision": precision, "dt": controller.dt, "verdict": status, "statement": statement}
        print_json({"format": kind, "files": list(files)} | said)
    else:
        console().print(statement, style=STYLES.get(status, STYLES["unknown"]))
        console().print(f"Sampling time: {'not recorded' if controller.dt is None else f'{controller.dt:g}'}")
        console().print(f"Saved {', '.join(map(str, files))}")
