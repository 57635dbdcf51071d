"""What an export says of its controller's safety, and the refusal to export one that is violated."""

from ....errors import ModelError
from ..controller import Controller


def assurance(controller: Controller, precision: str = "double") -> str:
    """Return in words what was proved of the controller as it runs in this precision, or that nothing was."""
    if controller.verdict is None:
        return "Nothing is proved of this controller: it records no verdict."
    if controller.verdict.status == "unknown":
        return f"Nothing is proved of this controller. {controller.verdict.statement}"
    if status_of(controller, precision) == "unknown":
        return (
            "Nothing is proved of this code: the proof does not cover the rounding of single precision. "
            f"In double precision: {controller.verdict.statement}"
        )
    return controller.verdict.statement


def status_of(controller: Controller, precision: str = "double") -> str:
    """Return the verdict's status for code in this precision, or "unverified" if there is no verdict."""
    verdict = controller.verdict
    if verdict is None:
        return "unverified"
    is_uncovered = precision == "single" and verdict.precision != "single"
    return "unknown" if verdict.status == "proved" and is_uncovered else verdict.status


def check_exportable(controller: Controller, allow_violated: bool) -> None:
    """Raise `ModelError` if the controller is known to break a limit, unless that is allowed."""
    if status_of(controller) == "violated" and not allow_violated:
        raise ModelError(
            f"{assurance(controller)} To export it anyway, pass allow_violated=True or --allow-violated."
        )
