"""Other people's programs on two test hosts, while a cable is pulled."""

import time
from collections.abc import Callable

from tool import PATIENCE, Hosts, Running, ToolTest


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.02)


class CabledTest(ToolTest):
    def setUp(self) -> None:
        self.bed: Hosts = self.hosts("up", "80mbit", "80mbit", "80mbit")

    def launch(self, host: int, program: object, *arguments: object) -> Running:
        return self.start(*arguments, tool=str(program), prefix=self.bed.on(host))

    def wait_for_listener(self, port: int) -> None:
        wait_until(lambda: self.bed("exec", 1, "ss", "-Hltn", f"sport = {port}"))

    def wait_for_traffic(self, sender: int, *cables: int) -> None:
        before = self.bed.bytes_sent(sender)

        def has_flowed() -> bool:
            now = self.bed.bytes_sent(sender)
            return all(now[cable] - before[cable] > 1_000_000 for cable in cables)

        wait_until(has_flowed)

    def pull_and_replug(self, sender: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        self.wait_for_traffic(sender, 0, 1, 2)
        self.bed("pull", 0)
        self.wait_for_traffic(sender, 1, 2)
        meanwhile()
        self.bed("plug", 0)
        self.wait_for_traffic(sender, 0, 1, 2)
