"""What the plug-ins for vLLM, verl and Ray share. Every process of vLLM imports this."""

import contextlib
import importlib.metadata
import inspect
import os
from collections.abc import Iterator
from typing import NamedTuple

from ._errors import Error, Status


class Framework(NamedTuple):
    name: str  # as pip knows it
    tested: str  # the release that the plug-in's tests run against

    def unknown(self, what: object) -> Error:
        return Error(
            Status.NOT_IMPLEMENTED,
            f"covey.{self.name} was tested with {self.name} {self.tested}, and does not know the "
            f"interface of this one, {importlib.metadata.version(self.name)}: {what}",
        )

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Tells a name that has moved from a package that is not installed."""
        try:
            yield
        except ImportError as cause:
            missing = cause.name or ""
            if not missing.startswith(f"{self.name}."):
                raise
            raise self.unknown(cause) from cause

    def check(self, subclass: type) -> None:
        """Refuses a base class with methods, or parameters, that the subclass has not heard of."""
        if lacking := sorted(getattr(subclass, "__abstractmethods__", ())):
            raise self.unknown(f"it asks for the methods {lacking}")
        (base,) = subclass.__bases__
        for name in getattr(base, "__abstractmethods__", ()):
            ours, theirs = (inspect.signature(getattr(each, name)) for each in (subclass, base))
            if [*ours.parameters] != [*theirs.parameters]:
                raise self.unknown(f"{base.__name__}.{name} takes {[*theirs.parameters]}")


def own_address(default: str) -> str:
    """Where other hosts reach this one: COVEY_ADDRESS, or else where the framework says."""
    return os.environ.get("COVEY_ADDRESS") or (f"[{default}]" if ":" in default else default)
