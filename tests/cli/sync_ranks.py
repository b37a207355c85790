"""Starts the ranks of a `sync`, as a launcher would."""

import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from model_files import ModelTest
from tool import Hosts, Running


class RanksTest(ModelTest):
    def setUp(self) -> None:
        super().setUp()
        self.paths = [self.here / str(rank) for rank in range(3)]
        self.source = self.paths[0]

    def on_loopback(self, size: int) -> list[dict[str, str]]:
        """Each rank's variables. The port stays bound, or the kernel could give it to a rank."""
        reserved = self.enterContext(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{reserved.getsockname()[1]}"
        shared = {"USBRDMA_SIZE": str(size), "USBRDMA_COORDINATOR": coordinator}
        return [{**shared, "USBRDMA_RANK": str(rank)} for rank in range(size)]

    def start_ranks(
        self, size: int, *options: object, hosts: Hosts | None = None,
        env: Mapping[str, str] | None = None, prefix: Sequence[str] = (),
    ) -> list[Running]:
        """On `hosts`, each rank can reach only its neighbours."""
        ranks = []
        for rank, variables in enumerate(self.on_loopback(size)):
            if hosts:
                variables["USBRDMA_COORDINATOR"] = f"10.88.{max(rank - 1, 0)}.1:7481"
            ranks.append(self.start(
                "sync", self.paths[rank], "--json", "--no-key", *options,
                env={**variables, **(env or {})}, prefix=hosts.on(rank) if hosts else prefix,
            ))
        return ranks

    def reports(self, ranks: Sequence[Running]) -> list[Any]:
        ends = [rank.wait() for rank in ranks]
        self.assertEqual([end.returncode for end in ends], [0] * len(ends), ends)
        return [json.loads(end.stdout) for end in ends]

    def all_fail(self, ranks: Sequence[Running], pattern: str) -> None:
        for rank in ranks:
            end = rank.wait()
            self.assertEqual(end.returncode, 1, end.stderr)
            self.assertRegex(end.stderr, pattern)
