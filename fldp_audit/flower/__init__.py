"""Flower as the carrier of sealed messages. No app that passes through it is ever run.

Superlink and supernodes run with `--isolation process`, so they hand each task to an outside executor.
The coordinator and the sites are those executors, and take nothing from a task but its message.
"""

from importlib.metadata import PackageNotFoundError, version

from fldp_audit.common.errors import Refusal

_SERIES = "1.42."  # its executors' interface changes from release to release


def require_flower() -> None:
    try:
        found = version("flwr")
    except PackageNotFoundError:
        found = ""
    if not found.startswith(_SERIES):
        raise Refusal(
            f"This needs Flower {_SERIES[:-1]}. Install fldp-audit with its flower extra:"
            " pip install 'fldp-audit[flower]'."
        )
