"""What an export says of its controller's safety, and the refusal to export one that is violated."""

from ....errors import ModelError
from ..controller import Controller


def assurance(controller: Controller) -> str:
    """Return in words what was proved of the controller, or that nothing was."""
    if controller.verdict is None:
        return "Nothing is proved of this controller: it records no verdict."
    if controller.verdict.status == "unknown":
        return f"Nothing is proved of this controller. {controller.verdict.statement}"
    return controller.verdict.statement


def status_of(controller: Controller) -> str:
    """Return the verdict's status, or "unverified" if there is none."""
    return "unverified" if controller.verdict is None else controller.verdict.status


def check_exportable(controller: Controller, allow_violated: bool) -> None:
    if status_of(controller) == "violated" and not allow_violated:
        raise ModelError(
            f"{assurance(controller)} To export it anyway, pass allow_violated=True or --allow-violated."
        )
