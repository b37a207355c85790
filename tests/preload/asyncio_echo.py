"""usage: asyncio_echo.py serve | call ADDRESS STOP_FILE

The caller streams until STOP_FILE exists, and checks what comes back. Whenever a file `STOP_FILE.ask`
appears, it also makes a new connection."""

import asyncio
import hashlib
import random
import sys
from pathlib import Path

PORT = 8000


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    print("caller", writer.get_extra_info("peername")[0], flush=True)
    while data := await reader.read(1 << 20):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve() -> None:
    await (await asyncio.start_server(echo, port=PORT)).serve_forever()


async def ask(address: str) -> None:
    reader, writer = await asyncio.open_connection(address, PORT)
    writer.write(b"answered")
    writer.write_eof()
    print((await reader.read()).decode(), flush=True)
    writer.close()


async def call(address: str, stop: Path) -> None:
    reader, writer = await asyncio.open_connection(address, PORT)
    sent, received = hashlib.sha256(), hashlib.sha256()

    async def send() -> None:
        dice = random.Random(1)
        while not stop.exists():
            data = dice.randbytes(dice.choice((1, 5000, 700_000)))
            sent.update(data)
            writer.write(data)
            await writer.drain()
            if stop.with_suffix(".ask").exists():
                stop.with_suffix(".ask").unlink()
                await ask(address)
        writer.write_eof()

    async def receive() -> None:
        while data := await reader.read(1 << 20):
            received.update(data)

    await asyncio.gather(send(), receive())
    print("same" if sent.digest() == received.digest() else "different")


asyncio.run(serve() if sys.argv[1] == "serve" else call(sys.argv[2], Path(sys.argv[3])))
