"""A function that the user names as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from fldp_audit.common.errors import Refusal

USERS_MODULES = "_fldp_audit_user_"  # how their names begin; no other process can import one
_module_numbers = count()


def locate(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise Refusal(f"Name the function as FILE.py:FUNCTION, not as {reference!r}.")
    if not Path(file).is_file():
        raise Refusal(f"There is no file {file}.")
    return Path(file).resolve(), name


def load_function(reference: str) -> Callable[..., Any]:
    """Run the file, which may import its neighbours as a script could, and return the function."""
    path, name = locate(reference)
    spec = importlib.util.spec_from_file_location(f"{USERS_MODULES}{next(_module_numbers)}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that no neighbour shadows an installed package
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as failure:
        raise Refusal(
            f"{path.name} failed to run: {type(failure).__name__}: {failure}"
        ) from failure
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise Refusal(f"{path.name} has no function {name!r}.")
    return function


class Reloader:
    """Loads a function again and again as a new process would, with the modules beside its file."""

    def __init__(self, reference: str) -> None:
        self._reference, self._folder = reference, locate(reference)[0].parent
        self._own_modules: list[str] | None = None

    def _is_own_module(self, name: str) -> bool:
        file = Path(vars(sys.modules[name]).get("__file__") or "")
        is_installed = "site-packages" in file.parts or name.split(".")[0] == "fldp_audit"
        return file.is_relative_to(self._folder) and not is_installed

    def __call__(self) -> Callable[..., Any]:
        if self._own_modules is None:
            before = set(sys.modules)
            function = load_function(self._reference)
            self._own_modules = [
                name for name in set(sys.modules) - before if self._is_own_module(name)
            ]
            return function
        for name in self._own_modules:
            sys.modules.pop(name, None)
        return load_function(self._reference)

    @contextmanager
    def afresh(self) -> Iterator[Callable[..., Any]]:
        """Another copy of the function. Afterwards the first has its own modules again."""
        first = {name: sys.modules[name] for name in self._own_modules or () if name in sys.modules}
        try:
            yield self()
        finally:
            sys.modules.update(first)
