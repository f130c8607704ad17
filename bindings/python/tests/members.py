"""Runs a function on every member of a new group."""

from collections.abc import Callable
from typing import Any

import covey

from actors import PATIENCE


def each(mesh: Any, function: Callable[[covey.Group], Any], **options: Any) -> list[Any]:
    """Each rank's result, or its covey.Error. A member that is left waiting outlasts the test."""

    def member(_: object) -> Any:
        with covey.Group(timeout=10 * PATIENCE, **options) as group:
            try:
                return function(group)
            except covey.Error as error:
                return error

    return list(mesh.run.call(member).get(2 * PATIENCE).values())


def assert_refused(results: list[Any], *words: str) -> None:
    for error in results:
        assert isinstance(error, covey.Error) and error.status == covey.Status.INVALID, error
        assert all(word in error.message for word in words), error
