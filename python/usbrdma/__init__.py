"""One channel over every link between two machines, and collectives on it.

Each call that waits, such as `peer.send(data)`, blocks with the GIL released. Its `start` form,
`peer.send.start(data)`, returns an `Operation` at once, which asyncio can await.
"""

from usbrdma import models
from usbrdma._core import Reduce
from usbrdma.channel import (
    Access,
    Channel,
    Grant,
    Lane,
    Listener,
    Message,
    Options,
    Remote,
    connect,
    listen,
)
from usbrdma.errors import Code, Error
from usbrdma.group import Group, join
from usbrdma.operation import Operation

__all__ = [
    "Access", "Channel", "Code", "Error", "Grant", "Group", "Lane", "Listener", "Message", "Operation",
    "Options", "Reduce", "Remote", "connect", "join", "listen", "models",
]
