"""Streams bytes over one MPTCP connection, and prints when they arrived.

usage: mptcp_stream.py receive PORT | send HOST PORT SECONDS
"""

import json
import socket
import sys
import time

BLOCK = 1 << 20


def receive(port: int) -> None:
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP)
    listener.bind(("0.0.0.0", port))
    listener.listen()
    connection, _ = listener.accept()
    buffer = bytearray(BLOCK)
    total = 0
    deliveries = [(time.monotonic(), 0)]
    while count := connection.recv_into(buffer):
        total += count
        now = time.monotonic()
        if now - deliveries[-1][0] > 0.0005:
            deliveries.append((now, total))
    json.dump({"deliveries": deliveries}, sys.stdout)


def send(host: str, port: int, seconds: float) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP) as connection:
        connection.connect((host, port))
        block = b"\x5a" * BLOCK
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            connection.sendall(block)


if __name__ == "__main__":
    if sys.argv[1] == "receive":
        receive(int(sys.argv[2]))
    else:
        send(sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
