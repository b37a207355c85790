"""`--to`, through real OpenSSH."""

import json
import os
import pty
import re
import select
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from model_files import (
    MIB,
    ModelTest,
    bytes_stored,
    whole_chunks_in,
    write_noise,
    write_repository,
)
from ssh_hosts import SSHD, ssh_servers
from tool import PATIENCE, TOOL, Running

RING = {1: "10.88.0.2", 2: "10.88.2.1"}
AWKWARD = """-a b 'c' "d" $(touch ran) `touch ran`; * \\ $HOME\n\udcff"""


def without_waits(errors: str) -> str:
    """A loaded machine may be slow to log in."""
    return re.sub(r"usbrdma: waiting for .*\n", "", errors)


class SshTest(ModelTest):
    def cluster(self, routes: Mapping[int, str], *shape: object) -> None:
        if not SSHD.exists():
            print(f"SKIPPED: {self.id()} needs openssh-server")
            self.skipTest("no sshd")
        self.bed = self.hosts(*shape)
        self.ssh = self.enterContext(ssh_servers(self.here, self.bed.on, routes, Path(TOOL)))

    def to(self, hosts: str, *arguments: object, env: Mapping[str, str] | None = None) -> Running:
        # With no terminal, wherever the tests run.
        return self.start(*arguments, "--to", hosts, "--ssh", self.ssh, env=env, prefix=["setsid", *self.bed.on(0)])

    def output(self, running: Running) -> str:
        done = running.wait()
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def processes(self, host: int) -> list[str]:
        """The command lines of what runs on a host, other than sshd."""
        ids = subprocess.check_output(["ip", "netns", "pids", f"{self.bed.name}-{host}"], text=True).split()
        listing = subprocess.run(["ps", "-o", "args=", "-p", ",".join(ids or ["0"])], capture_output=True, check=False)
        return [line for line in listing.stdout.decode(errors="replace").splitlines() if "sshd" not in line]

    def test_any_path_crosses_as_text_and_the_copy_outlasts_the_cable_that_ssh_is_on(self) -> None:
        self.cluster(RING, "ring", 3, "100mbit")
        source = self.here / AWKWARD
        write_noise(source / AWKWARD, 24 * MIB)
        # No rank may look at another key than the run's.
        write_noise(self.here / "home1/.config/usbrdma/key", 10)
        running = self.to(f"box-1:{AWKWARD},box-2:~/x\\,{AWKWARD}", "sync", source, "--json", "--limit", "8MB/s",
                          env={"USBRDMA_KEY_FILE": "/absent", "USBRDMA_PEER_TIMEOUT_MS": "600000"})
        self.until(lambda: running.process.poll() is not None or whole_chunks_in(self.here / "home1", source / AWKWARD))
        # The source stands still, however long the next steps take.
        running.process.send_signal(signal.SIGSTOP)
        self.assertEqual(self.processes(1), ["usbrdma sync --ssh-rank"])
        self.bed("pull", 0)
        self.assertFalse((self.here / "home1" / AWKWARD / AWKWARD).exists())
        running.process.send_signal(signal.SIGCONT)
        reports = [json.loads(line) for line in self.output(running).splitlines()]
        self.assertEqual([(each.get("host"), each["bytes_received"]) for each in reports],
                         [(None, 0), ("box-1", 24 * MIB), ("box-2", 24 * MIB)])
        self.assert_same(self.here / "home1" / AWKWARD, source)
        self.assert_same(self.here / "home2" / f"x,{AWKWARD}", source)
        self.assertEqual([*self.here.rglob("ran"), *Path().glob("ran")], [])
        self.until(lambda: not any(self.processes(host) for host in range(3)))

    def test_a_hugging_face_model_goes_from_cache_to_cache_past_a_jump_host(self) -> None:
        self.cluster({1: "10.88.0.2", 2: "10.88.1.2 via box-1"}, "chain", 3)
        repository = write_repository(self.here / "hf/hub", shared=True)
        unfinished = write_noise(repository / "blobs/other.incomplete", MIB)
        env = {"HF_HOME": str(self.here / "hf"), "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": ""}
        done = self.to("box-1,box-2:disk", "sync", "org/m", env=env).wait()
        self.assertEqual((done.returncode, without_waits(done.stderr)), (0, ""))
        unfinished.unlink()
        for host, hub in (("box-1", "home1/.cache/huggingface/hub"), ("box-2", "home2/disk")):
            copy = self.here / hub / repository.name
            self.assert_same(copy, repository)
            self.assertEqual(bytes_stored(copy), 3 * MIB + 14)
            self.assertIn(f"{host}:{copy} received 3 MiB", done.stdout)
        self.assertIn("no model in the Hugging Face cache", self.to("box-1", "sync", "org/x", env=env).wait().stderr)

        # A path of that name wins, and goes to the same absolute path.
        write_noise(self.here / "org/m", 10)
        done = self.start("sync", "org/m", "--to", "box-1", "--ssh", self.ssh, env=env,
                          prefix=["env", "-C", str(self.here), *self.bed.on(0)]).wait()
        self.assertIn(f"box-1:{self.here}/org/m received 0 B", done.stdout)

    def test_hosts_that_only_a_router_joins_find_each_other(self) -> None:
        self.cluster({2: "10.88.1.2"}, "chain", 3)
        self.bed("exec", 1, "sysctl", "-qw", "net.ipv4.ip_forward=1")
        self.bed("exec", 0, "ip", "route", "add", "default", "via", "10.88.0.2")
        self.bed("exec", 2, "ip", "route", "add", "default", "via", "10.88.1.1")
        source = write_noise(self.here / "w", MIB)
        self.output(self.to("box-2:copy", "sync", source))
        self.assert_same(self.here / "home2/copy", source)

    def test_a_folder_goes_inside_a_path_that_ends_in_a_slash_as_with_rsync(self) -> None:
        self.cluster({1: "10.88.0.2"}, "chain", 2)
        source = write_noise(self.here / "m/w", 10).parent
        self.output(self.to("box-1:a/,box-1:~,box-1:b", "sync", source))
        self.output(self.to("box-1:c/", "sync", f"{source}/"))
        for copy in ("a/m", "m", "b", "c"):
            self.assert_same(self.here / "home1" / copy, source)

    def test_a_login_that_hangs_fails_at_the_join_timeout(self) -> None:
        self.fails(1, "box did not start usbrdma", "sync", self.here, "--to", "box", "--ssh", "sh -c 'read line'",
                   env={"USBRDMA_JOIN_TIMEOUT_MS": "100"}, prefix=["setsid"])

    def test_every_host_that_cannot_take_part_is_named(self) -> None:
        self.cluster(RING, "ring", 3)
        source = write_noise(self.here / "w", 10)
        (self.here / "home1/it's").write_text("#!/bin/sh\necho 'Welcome! usbrdma rank 99.0'\n")
        (self.here / "home1/it's").chmod(0o700)
        done = self.to("box-1,box-2,10.88.9.9", "sync", source, "--remote-tool", "~/it's").wait()
        self.assertEqual(done.returncode, 1)
        for words in ("box-1 has usbrdma 99.0", "box-2 cannot run '~/it's'", "ssh cannot reach 10.88.9.9"):
            self.assertIn(words, done.stderr)

        write_noise(self.here / "home2/file", 10)
        done = self.to("box-1:w,box-2:file/w", "sync", source).wait()
        self.assertEqual(done.returncode, 1)
        self.assertRegex(without_waits(done.stderr), r"^usbrdma: rank 2: .*Not a directory\n  rank 2 is box-2\n$")
        self.until(lambda: not any(self.processes(host) for host in range(3)))

    def test_no_process_is_left_however_it_is_stopped(self) -> None:
        self.cluster(RING, "ring", 3)
        source = write_noise(self.here / "w", 4 * MIB)
        for number, send in ((signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGKILL, os.kill)):
            running = self.start(
                "sync", source, "--to", f"box-1:{number}/,box-2:{number}/", "--ssh", self.ssh, "--limit", "1kB/s",
                env={"USBRDMA_PEER_TIMEOUT_MS": "600000"}, prefix=["env", "--default-signal", "setsid", *self.bed.on(0)])
            target = self.here / f"home2/{number}"
            self.until(lambda: any(target.glob(".*.part")))  # noqa: B023
            send(running.process.pid, number)
            self.assertEqual(running.wait().returncode, -number)
            self.until(lambda: not any(self.processes(host) for host in range(3)))

    def test_on_a_terminal_ssh_asks_its_questions_in_turn_and_there_is_one_bar(self) -> None:
        self.cluster(RING, "ring", 3)
        source = write_noise(self.here / "w", 4 * MIB)
        ssh = f"{self.ssh} -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=ask"
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        process = self.enterContext(subprocess.Popen(
            ["setsid", "--ctty", *self.bed.on(0), TOOL, "sync", source, "--to", "box-1:w,box-2:w", "--ssh", ssh,
             "--limit", "4MB/s"], stdin=terminal, stdout=terminal, stderr=terminal))
        self.addCleanup(process.kill)
        seen, answers = b"", 0
        while b"box-2:/" not in seen:
            self.assertTrue(select.select([screen], [], [], PATIENCE)[0], seen)
            seen += os.read(screen, 4096)
            if seen.count(b"(yes/no") > answers:
                answers += 1
                self.assertEqual(sum(line.startswith("ssh ") for line in self.processes(0)), answers)
                os.write(screen, b"yes\n")
        self.assertEqual((process.wait(PATIENCE), answers), (0, 2))
        self.assertRegex(seen, rb"\r\[#+-*\] +\d+% of 4 MiB")
        self.assertNotRegex(seen, rb"box-\d: [^\r\n]*%")

    def test_topo_judges_the_hosts_that_it_starts(self) -> None:
        self.cluster(RING, "ring", 3, "100mbit")
        self.bed("delete", 1)
        done = self.to("box-1,box-2", "topo", "--json", "--seconds", 0.01, "--expect", "ring").wait()
        self.assertEqual(done.returncode, 1, done.stderr)
        report = json.loads(done.stdout)
        self.assertEqual([(lane["from"], lane["to"]) for lane in report["lanes"]], [(0, 1), (0, 2)])
        self.assertIn(("missing", 1, 2), [(each["kind"], each["from"], each["to"]) for each in report["faults"]])
        self.assertIn("no faults", self.output(self.to("box-1", "topo", "--seconds", 0.01)))
        self.fails(2, "'box-1:path' is not", "topo", "--to", "box-1:path")

    def test_a_malformed_host_is_a_mistake_on_the_command_line(self) -> None:
        for hosts in ("", "a,", "a,a", "a:", ":p", "-oProxyCommand=x", "a b", "a;b", "$(a)", "me@", "me@-oX", "[::1"):
            self.fails(2, "--to", "sync", self.here, f"--to={hosts}", "--ssh", "false")
        self.fails(1, "this machine has no absent-ssh", "sync", self.here, "--to", "a", "--ssh", "absent-ssh")
        self.fails(1, "ssh cannot reach me@::1,", "sync", self.here, "--to", "me@[::1]:p", "--ssh", "sh -c 'exit 255'")
