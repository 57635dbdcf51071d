"""`graphopt verify`."""

from pathlib import Path

from ..control import changes_since, long_run, verify
from ..control.report import ControllerReport
from ..errors import ModelError
from ..io.results import check_writable, save
from ..solvers import rank
from ..solvers.comm import Communicator
from . import findings
from .output import console, print_json, stdout_kept_for
from .problems import is_onnx, load_controller, load_problem


def run(
    reference: str,
    file: Path,
    time_limit: float | None,
    between_samples: bool,
    report: Path | None,
    record: bool,
    as_json: bool,
) -> bool:
    """Verify a saved controller, and return True unless it is violated or its long run fails."""
    with stdout_kept_for(as_json):
        name, problem = load_problem(reference)
        controller = load_controller(file, problem)
        if record and is_onnx(file):
            raise ModelError(
                "--record needs a controller.json. Make one with "
                f"graphopt export {file} --problem {reference} --format json"
            )
        if report:
            check_writable(report.parent)
        with console(stderr=True).status("Verifying"):
            verdict = Communicator.world().on_first_rank(
                lambda: verify(problem, controller, time_limit=time_limit, between_samples=between_samples)
            )
            page = ControllerReport(problem, controller, verdict, name) if report else None
            late = page.late if page else long_run(problem, controller)
        if report and page and rank() == 0:
            save({report: page.html()})
        changes = changes_since(controller.verdict, problem) if controller.verdict else []
        if changes:
            console(stderr=True).print(
                f"This problem differs in its {' and '.join(changes)} from the one that {file} records."
            )
        if record:
            # Through a link, the file itself is replaced.
            Communicator.world().on_first_rank(lambda: controller.with_verdict(verdict).save(file.resolve()))
            console(stderr=True).print(f"Recorded the verdict in {file}")
        elif not is_onnx(file) and (
            controller.verdict is None or controller.verdict.status != verdict.status
        ):
            console(stderr=True).print(f"{file} does not have this verdict. --record writes it there")
    if as_json:
        basics = {"problem": name, "status": verdict.status, "seconds": verdict.seconds, "report": report}
        print_json(basics | {"changes": changes} | findings.summary(problem, verdict, late))
    else:
        findings.print_verdict(verdict, late)
        findings.print_details(verdict, late)
    return verdict.status != "violated" and not late.failed
