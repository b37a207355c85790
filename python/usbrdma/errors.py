"""The exception that the library raises, and its codes."""

import enum


class Code(enum.IntEnum):
    """Why an operation failed. The numbers are those of `usbrdma::errc`, and never change."""

    SYSTEM = 0
    """The system refused for a reason of its own, which is in `Error.errno`."""
    TIMED_OUT = 1
    CANCELLED = 2
    CLOSED = 3
    PEER_LOST = 4
    TYPE_MISMATCH = 5
    MESSAGE_TOO_LONG = 6
    ACCESS_DENIED = 7
    COLLECTIVE_MISMATCH = 8
    INVALID_ARGUMENT = 9
    OUT_OF_RANGE = 10
    HOST_NOT_FOUND = 11
    CONNECTION_REFUSED = 12
    CONNECTION_RESET = 13
    ADDRESS_IN_USE = 14
    NO_LANE = 15
    PROTOCOL_ERROR = 16
    VERSION_MISMATCH = 17
    AUTHENTICATION_FAILED = 18
    DEVICE_ERROR = 19
    NOT_SUPPORTED = 20
    LIMIT_EXCEEDED = 21
    CORRUPT_DATA = 22
    SOURCE_CHANGED = 23


class Error(Exception):
    """Its text names the peer, the step and, if there is one, the remedy."""

    def __init__(self, text: str, code: int, errno: int = 0) -> None:
        super().__init__(text, code, errno)
        self.code = Code(code)
        self.errno = errno

    def __str__(self) -> str:
        return str(self.args[0])
