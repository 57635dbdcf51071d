"""The step of graphopt's build that installs its start-up files. Only setuptools imports this module."""

from pathlib import Path

from setuptools.command.build_py import build_py

START_UP_FILES = "graphopt.pth", "graphopt.start", "graphopt_pyomo_hook.py"


class BuildWithStartUpFiles(build_py):  # type: ignore[misc]
    """It also copies those files to the top of the wheel, which is unpacked in site-packages."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name in START_UP_FILES:
            self.copy_file(str(Path(__file__).with_name(name)), str(Path(top, name)))
