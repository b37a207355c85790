import json
import os
import pty
import subprocess
import time
from typing import Any

from tool import PATIENCE, TOOL, Running, ToolTest

OPERATIONS = ("send", "write", "read", "pingpong", "rate")
TCP = {"USBRDMA_LANES": "tcp"}


class Bench(ToolTest):
    def listen(self, *options: object) -> tuple[Running, str]:
        listener = self.start("bench", "--listen", "127.0.0.1:0", *options, env=TCP)
        return listener, listener.expect(r"^listening on (.*)")[1]

    def measure(self, address: str, *options: object) -> Any:
        return json.loads(self.succeeds("bench", address, "--json", "--seconds", 0.05, *options))

    def test_every_operation_reports_figures_that_agree(self) -> None:
        _, address = self.listen()
        for operation in OPERATIONS:
            for size in (1, 100_003):
                with self.subTest(operation=operation, size=size):
                    report = self.measure(address, "--op", operation, "--size", size, "--depth", 3)
                    ways = 2 if operation == "pingpong" else 1
                    self.assertEqual((report["op"], report["size"]), (operation, size))
                    self.assertGreaterEqual(report["operations"], 3)
                    self.assertEqual(report["bytes"], report["operations"] * size * ways)
                    self.assertAlmostEqual(
                        report["bits_per_second"] * report["seconds"] / 8 / report["bytes"], 1)
                    self.assertLessEqual(report["p50_microseconds"], report["p99_microseconds"])
                    (lane,) = report["lanes"]
                    self.assertGreaterEqual(lane["bytes_sent"] + lane["bytes_received"], report["bytes"])

    def test_sizes_are_read_with_their_units(self) -> None:
        _, address = self.listen()
        for text, size in (("64K", 65536), ("64kib", 65536), ("1.5MB", 1_500_000), ("7 B", 7)):
            self.assertEqual(self.measure(address, "--size", text, "--depth", 1)["size"], size)

    def test_one_address_finds_every_cable_and_the_counters_agree(self) -> None:
        hosts = self.hosts("up", "200mbit", "200mbit", "200mbit")
        listener = self.start("bench", "--listen", "0.0.0.0:7471", "--once", prefix=hosts.on(1))
        listener.expect("^listening")
        report = json.loads(self.succeeds("bench", "10.88.0.2:7471", "--json", "--seconds", 1,
                                          "--verify-all", "--size", "1MiB", prefix=hosts.on(0)))
        self.assertEqual(listener.wait().returncode, 0)
        sent = {lane["name"]: lane["bytes_sent"] for lane in report["lanes"]}
        for cable, counted in enumerate(hosts.bytes_sent(0)):
            self.assertGreater(sent[f"tcp:cable{cable}"], 100_000)
            self.assertGreaterEqual(counted, sent[f"tcp:cable{cable}"])

    def test_a_terminal_shows_the_lanes_while_it_runs(self) -> None:
        _, address = self.listen()
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        subprocess.run([TOOL, "bench", address, "--seconds", "0.8", "--size", "64K"], check=True,
                       stdout=subprocess.DEVNULL, stderr=terminal, timeout=PATIENCE)
        os.set_blocking(screen, False)
        self.assertRegex(os.read(screen, 65536).decode(), r"tcp:lo +up .*b/s")

    def test_a_listener_outlives_callers_that_are_greedy_or_die(self) -> None:
        _, address = self.listen("--max-memory", "20MiB")
        self.fails(1, "--max-memory", "bench", address, "--size", "16MiB")
        caller = self.start("bench", address, "--seconds", 100, "--size", "64K")
        time.sleep(0.5)
        caller.stop()
        self.assertGreater(self.measure(address, "--size", "1MiB", "--depth", 2)["bytes"], 0)

    def test_a_caller_fails_when_the_listener_dies(self) -> None:
        listener, address = self.listen()
        caller = self.start("bench", address, "--seconds", 100)
        time.sleep(0.5)
        listener.stop()
        done = caller.wait()
        self.assertEqual((done.returncode, done.stdout), (1, ""))

    def test_bad_options_are_named(self) -> None:
        self.fails(2, "--listen", "bench")
        self.fails(2, "--listen", "bench", "--listen", "127.0.0.1:0", "127.0.0.1:1")
        for option, value in (("--op", "fly"), ("--size", "0"), ("--size", "-1"), ("--size", "4XB"),
                              ("--size", "99999999999TiB"), ("--depth", "0"), ("--depth", "-1"),
                              ("--seconds", "0"), ("--seconds", "nan"), ("--seconds", "soon")):
            self.fails(2, option, "bench", "127.0.0.1:1", f"{option}={value}")
        self.fails(2, "--max-memory", "bench", "127.0.0.1:1", "--size", "4000TiB")

    def test_bad_addresses_are_named(self) -> None:
        listener, address = self.listen()
        self.fails(1, "in use", "bench", "--listen", address)
        listener.stop()
        self.fails(1, "refused", "bench", address)
        self.fails(2, "127.0.0.1:99999", "bench", "127.0.0.1:99999")
