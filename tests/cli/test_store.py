import json
import time
from collections.abc import Mapping
from pathlib import Path

from model_files import MIB, ModelTest, whole_chunks_in, write_noise


class StoreTest(ModelTest):
    def setUp(self) -> None:
        super().setUp()
        self.store = self.here / "store"
        self.cache = self.here / "cache"
        self.original = write_noise(self.store / "a model/w", 8 * MIB)

    def serve(self, env: Mapping[str, str] | None = None) -> None:
        self.server = self.start("serve", self.store, "--listen", "127.0.0.1:0", env=env)
        self.address = self.server.expect(r" on (\S+)$")[1]

    def pull(self, name: str = "a model", size: str = "20MiB") -> list[object]:
        return ["pull", self.address, name, "--cache", self.cache, "--cache-size", size]

    def test_pull_prints_the_path_and_warns_when_the_store_is_down(self) -> None:
        self.serve()
        printed = self.succeeds(*self.pull())
        self.assert_same(Path(printed.removesuffix("\n")), self.original.parent)
        hit = json.loads(self.succeeds(*self.pull(), "--json"))
        self.assertEqual((hit["outcome"], hit["bytes_received"]), ("hit", 0))
        self.assertEqual(self.server.stop().stderr, "")

        offline = self.start(*self.pull()).wait()
        self.assertEqual((offline.returncode, offline.stdout), (0, printed))
        self.assertIn("the store is down", offline.stderr)
        self.fails(1, self.address, *self.pull("another"))

    def test_processes_that_pull_together_fetch_once(self) -> None:
        self.serve()
        pulls = [self.start(*self.pull(), "--json", "--limit", "20MB/s") for _ in range(3)]
        received = [json.loads(pull.wait().stdout)["bytes_received"] for pull in pulls]
        self.assertEqual(sorted(received), [0, 0, 8 * MIB])

    def test_a_killed_pull_resumes(self) -> None:
        self.serve()
        first = self.start(*self.pull(), "--limit", "1MB/s")
        self.until(lambda: whole_chunks_in(self.cache, self.original) >= 2)
        first.stop()
        second = json.loads(self.succeeds(*self.pull(), "--json"))
        self.assertLessEqual(second["bytes_received"], 6 * MIB)
        self.assert_same(Path(second["path"]), self.original.parent)

    def test_the_cache_stays_right_and_within_its_size_whenever_a_pull_is_killed(self) -> None:
        random = self.seeded()
        names = ["a", "b", "c"]
        for name in names:
            write_noise(self.store / name, 4 * MIB)
        self.serve()
        started = time.monotonic()
        self.succeeds(*self.pull("a", "9MiB"))
        one_pull = time.monotonic() - started
        for _ in range(15):
            victim = self.start(*self.pull(random.choice(names), "9MiB"))
            time.sleep(random.uniform(0, one_pull))
            victim.stop()
            self.assertLessEqual(sum(p.stat().st_size for p in self.cache.glob("*/files/*")), 9 * MIB)
        for name in names:
            self.assert_same(Path(self.succeeds(*self.pull(name, "9MiB")).strip()), self.store / name)

    def test_a_pin_holds_until_it_is_undone(self) -> None:
        write_noise(self.store / "next", 16 * MIB)
        self.serve()
        self.succeeds(*self.pull(), "--pin")
        self.fails(1, "pinned", *self.pull("next"))
        self.succeeds(*self.pull(), "--unpin")
        self.succeeds(*self.pull("next"))

    def test_a_disk_smaller_than_the_cache_size_evicts_too(self) -> None:
        write_noise(self.store / "next", 6 * MIB)
        write_noise(self.store / "huge", 12 * MIB)
        self.mount(self.cache, "tmpfs", "size=10m")
        self.serve()
        first = Path(self.succeeds(*self.pull()).strip())
        self.fails(1, "the cache's disk has room for", *self.pull("huge"))
        self.assertTrue(first.exists())
        self.succeeds(*self.pull("next"))
        self.assertFalse(first.exists())

    def test_an_update_evicts_for_the_file_that_it_replaces(self) -> None:
        self.mount(self.cache, "tmpfs", "size=10m")
        self.serve()
        for name in "ba":
            write_noise(self.store / name, 4 * MIB)
            self.succeeds(*self.pull(name))
        (self.store / "a").write_bytes(bytes(4 * MIB))
        self.assert_same(Path(self.succeeds(*self.pull("a")).strip()), self.store / "a")

    def test_bad_requests_are_named_and_the_store_carries_on(self) -> None:
        key = self.key("key")
        self.serve(key)
        self.fails(1, "key", *self.pull())
        self.fails(1, "key", *self.pull(), env=self.key("another key"))
        self.fails(1, "outside the served folder", *self.pull("../key"), env=key)
        self.fails(1, "No such file", *self.pull("absent"), env=key)
        self.fails(1, "the cache's size is 1 MiB", *self.pull(size="1MiB"), env=key)
        self.fails(2, "--cache-size", *self.pull(size="0"), env=key)
        self.fails(2, "not a size", *self.pull(size="big"), env=key)
        self.succeeds(*self.pull(), env=key)

    def test_serve_needs_a_folder_and_beyond_loopback_a_key(self) -> None:
        self.fails(2, "absent", "serve", self.here / "absent", "--listen", "127.0.0.1:0")
        self.fails(2, "'7480' is not HOST:PORT", "serve", self.store, "--listen", "7480")
        inside = self.hosts("up", "open").on(0)
        for listen in ("0.0.0.0:0", "[::]:0", "127.0.0.1:0,10.88.0.1:0"):
            self.fails(1, "--no-key", "serve", self.store, "--listen", listen, prefix=inside)
        command = ["serve", self.store, "--listen", "10.88.0.1:0"]
        self.start(*command, "--no-key", prefix=inside).expect("serving")
        self.start(*command, env=self.key("key"), prefix=inside).expect("serving")
