import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

from model_files import MIB, whole_chunks_in, write_noise
from sync_ranks import RanksTest
from tool import TOOL


def bytes_in_page_cache(path: Path) -> int:
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "-o", "RES", path]))


class SyncTest(RanksTest):
    def test_after_a_relay_is_killed_only_missing_chunks_move(self) -> None:
        hosts = self.hosts("chain", 3)
        original = write_noise(self.source / "w", 64 * MIB)
        ranks = self.start_ranks(3, "--limit", "16MB/s", hosts=hosts,
                                 env={"USBRDMA_PEER_TIMEOUT_MS": "600000"})
        self.until(lambda: hosts.bytes_sent(1)[1] > 20 * MIB)
        ranks[0].process.send_signal(signal.SIGSTOP)  # However slow the disk, it stays unfinished.
        self.assertLess(hosts.bytes_sent(0)[0], 64 * MIB)
        self.until(lambda: all(whole_chunks_in(path, original) for path in self.paths[1:]))
        ranks[1].stop()
        ranks[0].process.send_signal(signal.SIGCONT)
        self.all_fail([ranks[0], ranks[2]], "rank 1")
        held = [whole_chunks_in(path, original) for path in self.paths[1:]]
        self.assertTrue(all(0 < count < 64 for count in held), held)

        second = self.reports(self.start_ranks(3, hosts=hosts))
        for rank in (1, 2):
            self.assertLessEqual(second[rank]["bytes_received"], (64 - held[rank - 1]) * MIB)
            self.assert_same(self.paths[rank], self.source)

        third = self.reports(self.start_ranks(3, hosts=hosts))
        self.assertEqual([report["bytes_sent"] for report in third], [0, 0, 0])

    def test_a_rerun_puts_under_a_thousandth_on_the_cable(self) -> None:
        hosts = self.hosts("up", "open")
        size = 1 << 30
        for path in self.paths[:2]:
            path.touch()
            os.truncate(path, size)
        self.reports(self.start_ranks(2, hosts=hosts))
        self.assertLess(hosts.bytes_sent(0)[0] + hosts.bytes_sent(1)[0], size / 1000)

    def test_it_survives_a_pulled_cable_and_names_the_link_as_the_limit(self) -> None:
        hosts = self.hosts("up", "60mbit", "60mbit")
        write_noise(self.source / "w", 24 * MIB)
        ranks = self.start_ranks(2, hosts=hosts)
        self.until(lambda: min(hosts.bytes_sent(0)) > MIB)
        hosts("pull", 0)
        self.assertLess(sum(hosts.bytes_sent(0)), 24 * MIB)
        for report in self.reports(ranks):
            self.assertEqual((report["bottleneck"], report["bottleneck_rank"]), ("link", 1))
        self.assert_same(self.paths[1], self.source)

    def test_it_keeps_off_a_slow_link(self) -> None:
        hosts = self.hosts("ring", 3)
        hosts("rate", 0, "20mbit/32kb")
        self.source.touch()
        os.truncate(self.source, 128 * MIB)
        sent = [report["bytes_sent"] for report in self.reports(self.start_ranks(3, hosts=hosts))]
        self.assertEqual(sum(sent), 256 * MIB)
        self.assertLess(hosts.bytes_sent(0)[0], 16 * MIB)

    def test_on_a_ring_half_goes_each_way(self) -> None:
        hosts = self.hosts("ring", 3)
        write_noise(self.source / "w", 16 * MIB)
        self.reports(self.start_ranks(3, hosts=hosts))
        for sent in hosts.bytes_sent(0):
            self.assertAlmostEqual(sent / MIB, 8, delta=3)
        for path in self.paths[1:]:
            self.assert_same(path, self.source)

    def test_alone_it_is_a_mistake_unless_a_launcher_started_it(self) -> None:
        write_noise(self.source, 10)
        self.fails(2, "--to", "sync", self.source)
        self.succeeds("run", "-n", 1, "--", TOOL, "sync", self.source)

    def test_no_partial_file_has_its_final_name_whenever_a_rank_is_killed(self) -> None:
        random = self.seeded()
        for name in range(12):
            write_noise(self.source / str(name), random.randrange(3 * MIB))
        for _ in range(5):
            ranks = self.start_ranks(2, "--limit", "8MB/s")
            self.until(lambda: ranks[1].process.poll() is not None or any(self.paths[1].glob(".*")))
            time.sleep(random.uniform(0, 0.5))
            for rank in random.sample(ranks, 2):
                rank.stop()
            for copy in self.paths[1].glob("[0-9]*"):
                self.assert_same(copy, self.source / copy.name)
        self.reports(self.start_ranks(2))
        self.assert_same(self.paths[1], self.source)

    def test_a_target_that_is_too_small_is_refused_up_front(self) -> None:
        for name in "abc":
            write_noise(self.source / name, 2 * MIB)
        self.mount(self.paths[2], "tmpfs", "size=5m")
        self.all_fail(self.start_ranks(3), "not enough space .* needs 6 MiB, and 5 MiB are free")
        self.assertEqual([*self.paths[1].glob("*"), *self.paths[2].glob("*")], [])

    def test_a_disk_that_is_too_full_for_a_repair_keeps_its_file(self) -> None:
        write_noise(self.source / "w", 3 * MIB)
        self.mount(self.paths[1], "tmpfs", "size=4m")
        self.reports(self.start_ranks(2))
        self.reports(self.start_ranks(2))
        (self.source / "w").write_bytes(bytes(3 * MIB))
        self.all_fail(self.start_ranks(2), "No space left on device")
        self.assert_same(self.paths[1], write_noise(self.source / "w", 3 * MIB).parent)

    def test_an_update_needs_room_for_only_one_more_file(self) -> None:
        self.mount(self.paths[1], "tmpfs", "size=10m")
        for size in (3 * MIB, 3 * MIB + 1):
            for name in "ab":
                write_noise(self.source / name, size)
            self.reports(self.start_ranks(2))
        self.assert_same(self.paths[1], self.source)

    def test_a_read_only_folder_in_the_target_is_refused_up_front(self) -> None:
        write_noise(self.source / "a", 10)
        write_noise(self.source / "sub/w", 10)
        self.paths[1].mkdir()
        self.mount(self.paths[1] / "sub", "tmpfs", "ro")
        self.all_fail(self.start_ranks(2), "cannot write to .*sub.*Read-only file system")
        self.assertEqual(os.listdir(self.paths[1]), ["sub"])

    def test_a_read_only_target_is_refused(self) -> None:
        write_noise(self.source / "w", 10)
        self.mount(self.paths[1], "tmpfs", "ro")
        self.all_fail(self.start_ranks(3), "cannot write to .*Read-only file system")

    def test_it_works_without_direct_io_or_io_uring(self) -> None:
        for path in self.paths[:2]:
            self.mount(path, "ramfs")
        original = write_noise(self.source / "w", 5 * MIB + 3)
        with self.assertRaises(OSError):
            os.close(os.open(original, os.O_RDONLY | os.O_DIRECT))
        self.reports(self.start_ranks(3, env={"USBRDMA_BACKEND": "epoll"}))
        self.assert_same(self.paths[1], self.source)
        self.assert_same(self.paths[2], self.source)

    def test_over_4_gib_arrives_and_stays_out_of_the_page_cache(self) -> None:
        marks = {0: b"start", (1 << 32) - 2: b"across", (1 << 32) + MIB: b"end"}
        with self.source.open("wb") as sparse:
            for offset, mark in marks.items():
                os.pwrite(sparse.fileno(), mark, offset)
        size = self.source.stat().st_size
        self.assertEqual(self.reports(self.start_ranks(2))[1]["bytes_received"], size)
        for path in self.paths[:2]:
            self.assertLess(bytes_in_page_cache(path), 256 * MIB)
        self.assertEqual(self.paths[1].stat().st_size, size)
        with self.paths[1].open("rb") as copy:
            for offset, mark in marks.items():
                self.assertEqual(os.pread(copy.fileno(), len(mark), offset), mark)

    def test_many_files_need_few_descriptors(self) -> None:
        for name in range(300):
            write_noise(self.source / str(name % 7) / str(name), name)
        self.reports(self.start_ranks(2, prefix=["prlimit", "--nofile=160"]))
        self.assert_same(self.paths[1], self.source)

    def test_a_terminal_gets_a_progress_bar_and_a_summary(self) -> None:
        write_noise(self.source, 4 * MIB)
        variables = self.on_loopback(2)
        self.start("sync", self.source, "--limit", "2MB/s", env=variables[0])
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        summary = subprocess.check_output(
            [TOOL, "sync", self.paths[1]], stderr=terminal, env={**os.environ, **variables[1]},
            text=True, timeout=120,
        )
        self.assertRegex(summary, r"1 file, 4 MiB\. Received 4 MiB in .* The limit was .* rank \d")
        os.set_blocking(screen, False)
        bar = re.compile(r"\[#+-*\] +\d+% of 4 MiB +[\d.]+ [MG]b/s +\d+:\d\d left")
        self.assertRegex(os.read(screen, 65536).decode(), bar)

    def test_beyond_loopback_it_needs_a_key(self) -> None:
        hosts = self.hosts("up", "open")
        write_noise(self.source, 10)
        shared = {"USBRDMA_SIZE": "2", "USBRDMA_COORDINATOR": "10.88.0.1:7481"}
        variables = [{**shared, "USBRDMA_RANK": str(rank)} for rank in range(2)]
        for rank in range(2):
            self.fails(1, "--no-key", "sync", self.paths[rank], env=variables[rank], prefix=hosts.on(rank))
        key = self.key("key")
        first = self.start("sync", self.source, env={**variables[0], **key}, prefix=hosts.on(0))
        stranger = {**variables[1], **self.key("another key")}
        self.fails(1, "key", "sync", self.paths[1], env=stranger, prefix=hosts.on(1))
        self.succeeds("sync", self.paths[1], env={**variables[1], **key}, prefix=hosts.on(1))
        self.assertEqual(first.wait().returncode, 0)
        self.assert_same(self.paths[1], self.source)
