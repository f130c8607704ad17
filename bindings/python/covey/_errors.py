"""Statuses and exceptions."""

import enum


class Status(enum.IntEnum):
    """The numbers of covey/status.h."""

    OK = 0
    FAILED = 1
    INVALID = 2
    NO_MEMORY = 3
    LIMIT = 4
    FULL = 5
    PENDING = 6
    DEADLINE = 7
    CANCELLED = 8
    NOT_DELIVERED = 9
    PEER_LOST = 10
    NO_REPLY = 11
    NOT_FOUND = 12
    DENIED = 13
    OUT_OF_BOUNDS = 14
    STALE = 15
    NOT_IMPLEMENTED = 16
    UNAVAILABLE = 17
    IO = 18
    CORRUPT = 19
    INCOMPATIBLE = 20
    STOPPED = 21
    KILLED = 22


class Error(Exception):
    """A failure, with the library's status and message."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} [{self.status.name}]"
