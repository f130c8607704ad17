"""Marking methods as endpoints."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

if TYPE_CHECKING:
    from ._calls import Endpoint
    from ._ports import Port

P = ParamSpec("P")
R = TypeVar("R")

_CO_COROUTINE = 0x80


def is_async(function: object) -> bool:
    """As inspect.iscoroutinefunction, whose module would slow the start of every proc."""
    while isinstance(function, functools.partial):
        function = function.func
    return bool(getattr(getattr(function, "__code__", None), "co_flags", 0) & _CO_COROUTINE)


class EndpointSpec:
    """A method, and how it takes its messages."""

    def __init__(
        self,
        method: Any,
        concurrent: bool = False,
        explicit_response_port: bool = False,
        cancellable: bool = False,
        message: Any = None,
    ) -> None:
        decorator = "@concurrent_endpoint" if concurrent else "@endpoint"
        if isinstance(method, EndpointProperty):
            raise ValueError(f"{decorator} does not wrap @endpoint: use only one of them")
        if concurrent and not is_async(method):
            raise ValueError(f"{decorator} can only wrap async endpoints")
        if cancellable and not is_async(method):
            raise ValueError("a sync endpoint cannot be cancelled; it can ask context().cancelled")
        if message is not None and explicit_response_port:
            raise ValueError("an endpoint for a protobuf message answers by returning")
        self.method = method
        self.concurrent = concurrent
        self.ported = explicit_response_port
        self.cancellable = cancellable
        self.message = message
        self.__doc__ = method.__doc__


class EndpointProperty(EndpointSpec, Generic[P, R]):
    """An endpoint in its class. On a mesh of that class, the same name is an Endpoint."""

    if TYPE_CHECKING:  # to a type checker, a mesh is of its actors' class

        def __get__(self, instance: object, owner: object) -> Endpoint[P, R]: ...


def endpoints_of(cls: type) -> dict[str, EndpointSpec]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if isinstance(value, EndpointProperty)}


def is_async_actor(cls: type) -> bool:
    """Whether it needs an event loop. Raises if its endpoints disagree."""
    kinds = {name: is_async(each.method) for name, each in endpoints_of(cls).items()}
    if len(set(kinds.values())) > 1:
        raise ValueError(
            f"{cls.__name__} mixes both async and sync endpoints, and a sync one would block the "
            f"others' event loop. These are sync: {[n for n, kind in kinds.items() if not kind]}"
        )
    hooks = (getattr(cls, name, None) for name in ("__supervise__", "__cleanup__"))
    return any(kinds.values() or map(is_async, hooks))


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...


class _PortedDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], Awaitable[None] | None], /
    ) -> EndpointProperty[P, R]: ...


class _Marker:
    """`@endpoint`, or `@endpoint(...)` with these options.

    explicit_response_port: The method's first argument is a Port, through which it answers.
    cancellable: The coroutine is cancelled when its caller stops waiting.
    message: A protobuf class. C and Rust actors reach the endpoint by sending such a message.
    propagate, instrument: Accepted for Monarch's programs, and without effect.
    """

    def __init__(self, concurrent: bool) -> None:
        self._concurrent = concurrent

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]]
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R]) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[False] = False,
        cancellable: bool = False,
        message: type | None = None,
        propagate: object = None,
        instrument: bool = True,
    ) -> _Decorator: ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[True],
        cancellable: bool = False,
        propagate: object = None,
        instrument: bool = True,
    ) -> _PortedDecorator: ...
    def __call__(
        self,
        method: Any = None,
        *,
        explicit_response_port: bool = False,
        cancellable: bool = False,
        message: type | None = None,
        propagate: object = None,
        instrument: bool = True,
    ) -> Any:
        def mark(method: Any) -> Any:
            return EndpointProperty(
                method, self._concurrent, explicit_response_port, cancellable, message
            )

        return mark if method is None else mark(method)


endpoint = _Marker(concurrent=False)
"""Makes a method callable through a mesh. The actor takes no other message until it returns."""

concurrent_endpoint = _Marker(concurrent=True)
"""The same for an async method during whose awaits the actor takes further messages."""
