"""Today's tool against the released one, which $USBRDMA_RELEASED_TOOL names, in both directions."""

import concurrent.futures
import json
import os
import random
import socket
from pathlib import Path

from model_files import MIB, ModelTest, whole_chunks_in, write_noise
from tool import PATIENCE, TOOL, Running

RELEASED = os.environ["USBRDMA_RELEASED_TOOL"]
BOTH_WAYS = ((RELEASED, TOOL), (TOOL, RELEASED))


class AgainstTheRelease(ModelTest):
    def setUp(self) -> None:
        super().setUp()
        self.output(self.start("keygen", self.here / "key", tool=RELEASED))
        self.keyed = {"USBRDMA_KEY_FILE": str(self.here / "key")}
        self.original = write_noise(self.here / "store/model/weights", 8 * MIB)

    def output(self, running: Running) -> str:
        done = running.wait()
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def serve(self, tool: str) -> str:
        server = self.start("serve", self.here / "store", "--listen", "127.0.0.1:0", tool=tool,
                            env=self.keyed)
        return server.expect(r" on (\S+)$")[1]

    def pull(self, tool: str, address: str, cache: str, *options: str) -> Running:
        return self.start("pull", address, "model", "--cache", self.here / cache, "--cache-size",
                          "20MiB", "--json", *options, tool=tool, env=self.keyed)

    def test_bench_moves_verified_data_on_each_kind_of_lane(self) -> None:
        for listening, calling in BOTH_WAYS:
            for lanes in ("tcp", "shm"):
                env = {**self.keyed, "USBRDMA_LANES": lanes}
                listener = self.start("bench", "--listen", "127.0.0.1:0", tool=listening, env=env)
                address = listener.expect(r"^listening on (.*)")[1]
                for operation in ("send", "write", "read", "pingpong"):
                    with self.subTest(listening=listening, lanes=lanes, operation=operation):
                        self.assertIn("verified", self.output(self.start(
                            "bench", address, "--op", operation, "--size", 300_001, "--depth", 2,
                            "--seconds", 0.05, "--verify-all", tool=calling, env=env)))

    def test_a_channel_outlasts_the_cable_that_it_was_dialled_on(self) -> None:
        hosts = self.hosts("up", "200mbit", "200mbit")
        for port, (listening, calling) in enumerate(BOTH_WAYS, 7471):
            self.start("bench", "--listen", f"0.0.0.0:{port}", tool=listening, env=self.keyed,
                       prefix=hosts.on(1)).expect("^listening")
            before = hosts.bytes_sent(0)
            caller = self.start("bench", f"10.88.0.2:{port}", "--size", "256KiB", "--depth", 4,
                                "--seconds", 3, tool=calling, env=self.keyed, prefix=hosts.on(0))
            self.until(lambda: all(now - then > MIB
                                   for now, then in zip(hosts.bytes_sent(0), before, strict=True)))
            hosts("pull", 0)
            self.assertIn("verified", self.output(caller))
            hosts("plug", 0)

    def test_pull_fetches_from_the_other_release(self) -> None:
        for cache, (serving, pulling) in zip("ab", BOTH_WAYS, strict=True):
            report = json.loads(self.output(self.pull(pulling, self.serve(serving), cache)))
            self.assert_same(Path(report["path"]), self.original.parent)

    def test_a_group_of_both_releases_is_refused_on_every_rank(self) -> None:
        for port, tools in enumerate(BOTH_WAYS, 7481):
            env = {**self.keyed, "USBRDMA_SIZE": "2", "USBRDMA_COORDINATOR": f"127.0.0.1:{port}"}
            paths = (self.original, self.here / "copy")
            ranks = [self.start("sync", path, tool=tool, env={**env, "USBRDMA_RANK": str(rank)})
                     for rank, (path, tool) in enumerate(zip(paths, tools, strict=True))]
            for end in [rank.wait() for rank in ranks]:
                self.assertEqual(end.returncode, 1, end.stderr)
                self.assertIn("run the same release of usbrdma on both", end.stderr)

    def test_a_cache_of_the_release_is_a_hit(self) -> None:
        address = self.serve(RELEASED)
        old = json.loads(self.output(self.pull(RELEASED, address, "cache")))
        new = json.loads(self.output(self.pull(TOOL, address, "cache")))
        self.assertEqual((new["outcome"], new["bytes_received"], new["path"]), ("hit", 0, old["path"]))
        self.assertLessEqual(old.keys(), new.keys())
        self.assert_same(Path(new["path"]), self.original.parent)

    def test_a_cache_and_a_store_of_the_release_are_listed(self) -> None:
        address = self.serve(RELEASED)
        self.output(self.pull(RELEASED, address, "cache"))
        for where in ([address], ["--cache", str(self.here / "cache")]):
            self.assertIn("8 MiB  model", self.succeeds("list", *where, env=self.keyed))
        self.assertIn("too old", self.pull(TOOL, address, "other", "--exclude", "w*").wait().stderr)

    def test_a_model_with_links_is_pulled_and_cached_for_either_release(self) -> None:
        (self.original.parent / "link").symlink_to("weights")
        for cache, (serving, pulling) in zip("ab", BOTH_WAYS, strict=True):
            report = json.loads(self.output(self.pull(pulling, self.serve(serving), cache)))
            self.assert_same(Path(report["path"]), self.original.parent)
        address = self.serve(TOOL)
        for cache, tools in zip("cd", BOTH_WAYS, strict=True):
            outcomes = [json.loads(self.output(self.pull(tool, address, cache)))["outcome"] for tool in tools]
            self.assertEqual(outcomes, ["fetched", "hit"])

    def test_a_host_with_the_release_is_named(self) -> None:
        ssh = self.here / "ssh"
        ssh.write_text('#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"\n')
        ssh.chmod(0o700)
        self.fails(1, "box-b has an older usbrdma", "sync", self.original, "--to", "box-b", "--ssh", ssh,
                   "--remote-tool", RELEASED)

    def test_a_part_file_of_the_release_is_resumed(self) -> None:
        address = self.serve(RELEASED)
        first = self.pull(RELEASED, address, "cache", "--limit", "1MB/s")
        self.until(lambda: whole_chunks_in(self.here / "cache", self.original) >= 2)
        first.stop()
        report = json.loads(self.output(self.pull(TOOL, address, "cache")))
        self.assertLessEqual(report["bytes_received"], 6 * MIB)
        self.assert_same(Path(report["path"]), self.original.parent)

    def test_the_tunnel_carries_a_connection_both_ways(self) -> None:
        data = random.Random(1).randbytes(3 * MIB)
        service = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        service.settimeout(PATIENCE)
        for serving, listening in BOTH_WAYS:
            worker = self.start("tunnel", "--serve", "127.0.0.1:0", "--to",
                                f"127.0.0.1:{service.getsockname()[1]}", tool=serving, env=self.keyed)
            head = self.start("tunnel", "--listen", "127.0.0.1:0", "--via",
                              worker.expect(r"^serving \S+ on (.*)")[1], tool=listening, env=self.keyed)
            port = int(head.expect(r"^listening on .*:(\d+)")[1])
            head.expect("^connected to")
            client = self.enterContext(socket.create_connection(("127.0.0.1", port), PATIENCE))
            server = self.enterContext(service.accept()[0])
            server.settimeout(PATIENCE)
            for speaker, hearer in ((client, server), (server, client)):
                with concurrent.futures.ThreadPoolExecutor() as threads, hearer.makefile("rb") as stream:
                    heard = threads.submit(stream.read)
                    speaker.sendall(data)
                    speaker.shutdown(socket.SHUT_WR)
                    self.assertTrue(heard.result() == data)
