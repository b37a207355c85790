import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tool import PATIENCE, TOOL, Running, ToolTest

# The timeout is for a peer that a test has stopped.
TCP = {"USBRDMA_LANES": "tcp", "USBRDMA_PEER_TIMEOUT_MS": "120000"}
# A sample of Prometheus's text format, whose labels know only the escapes \\, \" and \n.
SAMPLE = re.compile(r'(\w+)(\{(?:\w+="(?:[^"\\]|\\[\\"n])*",?)+\})? (\S+)')


class Status(ToolTest):
    def listen(
        self, env: Mapping[str, str] = TCP, prefix: Sequence[str] = (), tool: str = TOOL
    ) -> tuple[Running, str]:
        listener = self.start("bench", "--listen", "127.0.0.1:0", env=env, prefix=prefix, tool=tool)
        return listener, listener.expect(r"^listening on (.*)")[1]

    def call(self, address: str, prefix: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Running:
        return self.start("bench", address, "--seconds", 1000, "--size", "64K", env=env, prefix=prefix)

    def status_when(self, running: Running, holds: Callable[[Any], object]) -> Any:
        """The first report on a process in which its one channel satisfies `holds`."""
        pid = running.process.pid
        deadline = time.monotonic() + PATIENCE / 4
        while True:
            done = self.start("status", "--json", pid).wait()
            for process in json.loads(done.stdout)["processes"] if done.returncode == 0 else []:
                if any(holds(channel) for channel in process["channels"]):
                    return process
            self.assertLess(time.monotonic(), deadline, done)
            time.sleep(0.1)

    def unshared(self, *options: str) -> list[str]:
        """A prefix that needs no more than `scripts/cables --sandbox` gives."""
        if os.geteuid() != 0:
            print(f"SKIPPED: {self.id()} needs root or user namespaces")
            self.skipTest("cannot make namespaces")
        return ["unshare", *options]

    def test_a_pulled_cable_is_shown_and_its_return_is_shown_and_logged(self) -> None:
        hosts = self.hosts("up", "100mbit", "100mbit")
        listener = self.start("bench", "--listen", "0.0.0.0:7471", prefix=hosts.on(1))
        listener.expect("^listening")
        caller = self.call("10.88.0.2:7471", hosts.on(0))

        def carrying(channel: Any) -> list[str]:
            return [lane["name"] for lane in channel["lanes"] if lane["bits_per_second_sent"] > 1e5]

        (channel,) = self.status_when(caller, lambda c: len(carrying(c)) == 2)["channels"]
        self.assertTrue(channel["peer"].endswith(f"/{listener.process.pid}"))
        self.assertEqual(channel["address"], "10.88.0.2:7471")
        for lane in channel["lanes"]:
            self.assertLess(lane["bits_per_second_sent"], 200e6)

        hosts("mute", 1)
        self.status_when(caller, lambda c: c["lanes"][1]["state"] == "down" and carrying(c) == ["tcp:cable0"])
        text = self.succeeds("status", caller.process.pid)
        self.assertRegex(text, r"tcp:cable1 +down +0\.0 Mb/s")
        self.assertRegex(text, r"\d\d:\d\d:\d\d  tcp:cable1 to \S+ is down: \w")
        self.assertRegex(self.succeeds("status", "--prometheus", caller.process.pid),
                         r'usbrdma_lane_up\{.*lane="tcp:cable1"\} 0\n')

        hosts("plug", 1)
        process = self.status_when(caller, lambda c: c["lanes"][1]["recoveries"] and "tcp:cable1" in carrying(c))
        states = [event["state"] for event in process["events"] if event["lane"] == "tcp:cable1"]
        self.assertEqual(states[-2:], ["down", "up"])
        self.assertLess(abs(process["events"][-1]["time"] - time.time()), PATIENCE)
        log = caller.stop().stderr + listener.stop().stderr
        self.assertRegex(log, r"(?s)warn: lane tcp:cable1 [^\n]* is down.*warn: lane tcp:cable1 [^\n]* is up again")

    def test_a_stopped_process_is_shown_and_a_killed_one_leaves_nothing(self) -> None:
        scratch = self.folder()
        places = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(scratch))
        listener, address = self.listen({**TCP, **places})
        pid = listener.process.pid
        self.assertIn("no channels", self.succeeds("status", pid))
        measured = json.loads(self.succeeds("bench", address, "--json", "--seconds", 0.05, "--size", "64K"))
        caller = self.call(address, env=TCP)
        self.status_when(listener, lambda c: c["lanes"][0]["bits_per_second_received"] > 0)

        listener.process.send_signal(signal.SIGSTOP)
        process = self.status_when(listener, lambda c: c["loop_away_seconds"] > 0)
        self.assertTrue(process["stopped"])
        (lane,) = process["channels"][0]["lanes"]
        self.assertEqual(list(lane), list(measured["lanes"][0]))
        self.assertEqual(lane["bits_per_second_received"], 0)
        self.assertGreater(lane["bytes_received"], 0)
        self.assertRegex(self.succeeds("status", pid), rf"pid {pid}, stopped\n.*\n.*this side's loop has been away")
        self.assertFalse(self.status_when(caller, lambda c: c["peer_silent_seconds"] > 0)["stopped"])

        (file,) = (fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "status" in os.readlink(fd))
        self.assertEqual((file.stat().st_nlink, file.stat().st_mode & 0o777), (0, 0o400))
        listener.stop()
        self.fails(1, f"process {pid} publishes no status", "status", pid)
        self.assertEqual(list(scratch.iterdir()), [])

    def test_a_process_can_turn_it_off(self) -> None:
        listener, _ = self.listen({"USBRDMA_STATUS": "off"})
        self.fails(1, "USBRDMA_STATUS=off", "status", listener.process.pid)

    def test_without_a_pid_it_finds_every_process_even_in_a_container(self) -> None:
        plain = self.listen()[0].process.pid
        parent = self.listen(prefix=self.unshared("--pid", "--fork", "--kill-child"))[0].process.pid
        contained = Path(f"/proc/{parent}/task/{parent}/children").read_text()
        found = {each["pid"]: each["command"] for each in json.loads(self.succeeds("status", "--json"))["processes"]}
        self.assertEqual([found.get(pid) for pid in (plain, int(contained), parent)], ["usbrdma", "usbrdma", None])

    def test_odd_names_stay_text_in_every_form(self) -> None:
        link = self.folder() / os.fsdecode(b'a"b\\c\x1b[J\xff\n}')
        link.symlink_to(TOOL)
        listener, address = self.listen(tool=str(link))
        rename = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
        host = "p\x1b[J\nq"
        self.call(address, [*self.unshared("--uts"), sys.executable, "-c", rename, host])
        pid = listener.process.pid
        process = self.status_when(listener, lambda c: c["lanes"])
        self.assertEqual(process["command"], 'a"b\\c\x1b[J\ufffd\n}')
        self.assertTrue(process["channels"][0]["peer"].startswith(host))
        text = self.succeeds("status", pid)
        self.assertNotIn("\x1b", text)
        self.assertIn(r" to p\x1b[J\x0aq/", text)

        metrics = subprocess.check_output([TOOL, "status", "--prometheus", str(pid)], timeout=PATIENCE).decode()
        self.assertNotIn("\x1b", metrics)
        families: list[str] = []
        for line in metrics.splitlines():
            if declared := re.fullmatch(r"# TYPE (\w+) (counter|gauge)", line):
                families.append(declared[1])
            elif not line.startswith("# HELP "):
                sample = SAMPLE.fullmatch(line)
                assert sample, line
                self.assertEqual(sample[1], families[-1])
                self.assertGreaterEqual(float(sample[3]), 0)
        self.assertEqual(len(families), len(set(families)))
        self.assertIn("usbrdma_lane_received_bytes_total", families)

    def test_watch_repeats_until_its_process_ends(self) -> None:
        listener, _ = self.listen()
        options = ["status", "--watch", "--interval", "0.05", str(listener.process.pid)]
        lines = self.start(*options, "--json")
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        drawn = self.enterContext(subprocess.Popen([TOOL, *options], stdout=terminal))
        self.addCleanup(drawn.kill)
        seen = b""
        while seen.count(b"\x1b[H\x1b[Jusbrdma, pid") < 2:
            self.assertTrue(len(seen) < 1000 and select.select([screen], [], [], PATIENCE)[0], seen)
            seen += os.read(screen, 100)
        lines.expect(r"^\{.*\}\n\{.*\}$")
        self.fails(1, "standard output", *options, prefix=["sh", "-c", '"$@" >/dev/full', "sh"])
        listener.process.kill()  # It stays a zombie.
        drawn.wait(PATIENCE)
        done = lines.wait()
        self.assertEqual((done.returncode, drawn.returncode), (0, 0))
        reports = [json.loads(line) for line in done.stdout.splitlines()]
        self.assertEqual({each["pid"] for report in reports for each in report["processes"]}, {listener.process.pid})

    def test_watch_outlasts_a_process_without_a_context(self) -> None:
        name = f"usbrdma-status:1:{os.getpid()}"
        with open(os.memfd_create(name), "rb"):
            watch = self.start("status", "--watch", "--interval", 0.05, "--json", os.getpid())
            watch.expect('"pid"')
        watch.expect(r'"processes":\[\]')
        with open(os.memfd_create(name), "rb"):
            watch.expect(r'"processes":\[\].*\n.*"pid"')

    def test_bad_options_are_named(self) -> None:
        self.fails(2, "--prometheus", "status", "--json", "--prometheus")
        self.fails(2, "--prometheus", "status", "--watch", "--prometheus")
        self.fails(2, "--watch", "status", "--interval", 1)
        self.fails(2, "--interval", "status", "--watch", "--interval", "nan")
        self.fails(2, "PID", "status", "box-b")
