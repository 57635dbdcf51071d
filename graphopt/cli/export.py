"""`graphopt export`."""

from pathlib import Path

from ..control import Controller
from ..control.policy.export.c import c_files
from ..control.policy.export.onnx import onnx_model
from ..io.results import save
from .output import console, print_json


def run(file: Path, kind: str, folder: Path, name: str, as_json: bool) -> None:
    controller = Controller.load(file)
    contents = c_files(controller, name) if kind == "c" else {f"{name}.onnx": onnx_model(controller)}
    files = {folder / file_name: content for file_name, content in contents.items()}
    save(files)
    if as_json:
        print_json({"format": kind, "files": list(files)})
    else:
        console().print(f"Saved {', '.join(map(str, files))}")
