"""A message, a write and an asyncio receive between two ends in one process, and then a collective."""

import asyncio

import numpy as np

import usbrdma

with usbrdma.listen("127.0.0.1:0") as listener:
    peer = usbrdma.connect(listener.addresses[0])
    other = listener.accept()

weights = np.arange(1_000_000, dtype=np.float32)
arrived = np.empty_like(weights)
receive = other.recv.start(arrived, tag=7)  # Returns at once.
peer.send(weights, tag=7)  # Blocks, with the GIL released.
print(receive.result().nbytes, "bytes")

cache = np.zeros(1024, dtype=np.float32)
grant = other.expose(cache, usbrdma.Access.WRITE)
other.send_remote(grant.remote)
peer.write(weights[:16], peer.recv_remote().slice(64, 64))  # slice(offset, nbytes)
grant.revoke()
print(cache[31])


async def answer() -> None:
    word = bytearray(4)
    await asyncio.gather(other.recv.start(word), peer.send.start(b"done"))
    print(word.decode())


asyncio.run(answer())

with usbrdma.join() as world:  # Under any launcher, or alone.
    world.all_reduce(weights, usbrdma.Reduce.SUM)
