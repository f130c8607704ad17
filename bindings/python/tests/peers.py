"""Other processes, which run the tests' own functions."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import ParamSpec, TypeVar

import covey
import pytest

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 60

# What a peer keeps from one call to the next.
kept = SimpleNamespace()


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


class Peer(concurrent.futures.ProcessPoolExecutor):
    def __init__(self, **environment: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _set_environment, (environment,))

    def run(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return self.submit(function, *arguments, **keywords).result(PATIENCE)


def sync(publisher: covey.Publisher, subscriber: covey.Subscriber, version: int) -> None:
    """Raises the update's error, if there is one."""
    publishing = publisher.publish_async(version, subscribers=1, timeout=PATIENCE)
    assert subscriber.update(version, timeout=PATIENCE) == version
    publishing.wait()


def fails(status: covey.Status, words: str = "") -> pytest.RaisesExc[covey.Error]:
    return pytest.RaisesExc(
        covey.Error, check=lambda error: error.status is status and words in error.message
    )
