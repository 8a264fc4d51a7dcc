"""Replaces attributes so that they can be put back, now or once their module is imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeVar

from steptop.system.stand_ins import Unbound
from steptop.tracer.core import is_the_jobs, tracer
from steptop.tracer.probes import dynamo

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Installer = Callable[["Patches"], None]


def hide_own_frame(error: BaseException) -> None:
    """So that the script's traceback reads as it would without the wrapper."""
    tracer.on_error(error)
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        error.__traceback__ = error.__traceback__.tb_next


def followed_by(
    see: Callable[[Any, tuple[Any, ...], dict[str, Any]], None],
) -> Callable[[Function], Function]:
    """For ``Patches.wrap``: shows ``see`` each call's result and arguments, outside compilation."""

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_compiling():
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_own_frame(error)
                raise
            see(result, args, kwargs)
            return result

        return wrapper

    return make


def unnoticed(wrapper: F) -> F:
    """So that a ``stacklevel`` does not count the wrapper's frame, in a warning or a log record.

    Both skip the frames of Python's import machinery, which they know by these words.
    """
    code = wrapper.__code__
    wrapper.__code__ = code.replace(co_filename=f"{code.co_filename} (as importlib._bootstrap)")
    return wrapper


class Patches:
    """The attributes that probes have replaced, and an import hook for those still to come."""

    def __init__(self, switched_off: Callable[[str, str], None] = lambda probe, why: None) -> None:
        self.switched_off = switched_off
        self._undo: list[Callable[[], object]] = []
        self._awaited: dict[str, list[tuple[str, Installer]]] = {}
        self._finding = False

    def install(self, probe: str, installer: Installer) -> None:
        """A probe that this torch cannot bear is taken out again, and it alone."""
        kept = len(self._undo)
        try:
            installer(self)
        except Exception as error:
            self._undo_down_to(kept)
            if is_the_jobs(error):
                raise
            self.switched_off(probe, f"{type(error).__name__}: {error}")

    def install_after_import(self, module: str, probe: str, installer: Installer) -> None:
        if module in sys.modules:
            self.install(probe, installer)
            return
        self._awaited.setdefault(module, []).append((probe, installer))
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Puts a function around the attribute, with a frame that the script does not count."""
        original = getattr(owner, name)
        self.replace(owner, name, functools.wraps(original)(unnoticed(make(original))))

    def replace(self, owner: Any, name: str, function: Function) -> None:
        original, inherited = vars(owner).get(name), name not in vars(owner)
        dynamo.skip(function.__code__)
        if isinstance(original, BuiltinFunctionType):
            function = Unbound(function)
        setattr(owner, name, function)

        def undo() -> None:
            if vars(owner).get(name) is not function:
                return  # wrapped in turn by other code; ours now passes calls through
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_removal(undo)

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._undo_down_to(0)

    def _undo_down_to(self, kept: int) -> None:
        while len(self._undo) > kept:
            self._undo.pop()()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited or self._finding:
            return None
        self._finding = True
        try:
            from importlib.util import find_spec

            spec = find_spec(name)
        finally:
            self._finding = False
        loader: Any = spec.loader if spec else None
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
            loader.exec_module = functools.partial(self._execute, loader, loader.exec_module)
        return spec

    def _execute(self, loader: object, execute: Function, module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        execute(module)
        for probe, installer in self._awaited.pop(module.__name__, ()):
            self.install(probe, installer)
