import errno
import json
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from model_files import (
    MIB,
    ModelTest,
    bytes_stored,
    refusing,
    whole_chunks_in,
    write_noise,
    write_repository,
)


class StoreTest(ModelTest):
    def setUp(self) -> None:
        super().setUp()
        self.store = self.here / "store"
        self.cache = self.here / "cache"
        self.original = write_noise(self.store / "a model/w", 8 * MIB)

    def serve(self, *options: str, env: Mapping[str, str] | None = None) -> None:
        self.server = self.start("serve", self.store, "--listen", "127.0.0.1:0", *options, env=env)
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

    def test_the_cache_has_a_default_place_and_remembers_its_size(self) -> None:
        write_noise(self.store / "next", 4 * MIB)
        self.serve()
        env = {"HOME": str(self.here), "XDG_CACHE_HOME": ""}
        self.assertEqual(json.loads(self.succeeds("list", "--json", env=env))["models"], [])
        self.fails(1, "--cache-size", "pull", self.address, "next", env=env)
        first = Path(self.succeeds("pull", self.address, "a model", "--cache-size", "10MiB", env=env).strip())
        self.assertTrue(first.is_relative_to(self.here / ".cache/usbrdma/models"))
        self.succeeds("pull", self.address, "next", "--pin", env=env)
        self.assertFalse(first.exists())
        listed = json.loads(self.succeeds("list", "--json", env=env))
        self.assertEqual(listed["size"], 10 * MIB)
        self.assertEqual([(model["name"], model["bytes"], model["pinned"], model["whole"])
                          for model in listed["models"]], [("next", 4 * MIB, True, True)])
        Path(listed["models"][0]["path"]).write_text("cut")
        self.assertRegex(self.succeeds("list", env=env), r"4 MiB  next .*pinned, not whole.*\n.* of 10 MiB in /")

    def test_list_shows_names_that_pull_takes(self) -> None:
        write_repository(self.store, shared=True, revisions=2)
        for name in ("q/README", "q/m-00001-of-00002.gguf", "q/m-00002-of-00002.gguf", "q/small.gguf",
                     "org/st/config.json", "org/st/vae/w.safetensors", ".hidden/x.gguf", "loose.safetensors"):
            write_noise(self.store / name, 10)
        (self.store / "q/dangling").symlink_to("nowhere")
        self.serve()
        listed = json.loads(self.succeeds("list", self.address, "--json"))["models"]
        self.assertEqual({model["name"]: model["bytes"] for model in listed}, {
            "a model": 8 * MIB, "loose.safetensors": 10, "org/m": 3 * MIB + 10, "org/st": 20,
            "q/m-00001-of-00002.gguf": 20, "q/small.gguf": 10})
        for model in listed:
            self.assertEqual(json.loads(self.succeeds(*self.pull(model["name"]), "--json"))["bytes"], model["bytes"])
        self.assertIn("8 MiB  a model\n", self.succeeds("list", self.address))

    def test_both_hugging_face_layouts_are_served_and_cached_once(self) -> None:
        for shared in (False, True):
            self.store = write_repository(self.here / f"hub{shared}", shared, revisions=2)
            self.serve()
            for outcome in ("fetched", "hit"):
                report = json.loads(self.succeeds(*self.pull(".", "4MiB"), "--json", "--verify"))
                self.assertEqual(report["outcome"], outcome)
                self.assert_same(Path(report["path"]), self.store)
                self.assertEqual(bytes_stored(Path(report["path"])), 3 * MIB + 14)

    def test_serve_follows_links_and_excludes_when_told_to_and_so_does_pull(self) -> None:
        for name in ("w", "secret/key", "m-00001-of-00002.gguf", "w.bin"):
            write_noise(self.here / "disk" / name, 10)
        (self.store / "m").symlink_to(self.here / "disk")
        self.serve()
        self.fails(1, "--follow-links", *self.pull("m"))
        self.serve("--follow-links", "--exclude", "/m/secret")
        self.fails(1, "No such file", *self.pull("m/secret/key"))
        done = self.start(*self.pull("m"), "--exclude", "*.bin").wait()
        self.assertEqual(sorted(path.name for path in Path(done.stdout.strip()).iterdir()),
                         ["m-00001-of-00002.gguf", "w"])
        self.assertIn("m-00002-of-00002.gguf", done.stderr)
        self.server.stop()
        self.succeeds(*self.pull("m"), "--exclude", "*.bin")
        self.fails(1, self.address, *self.pull("m"))

    def test_a_pull_that_excludes_leaves_the_whole_copy_alone(self) -> None:
        write_noise(self.store / "a model/notes", 10)
        self.serve()
        whole = Path(self.succeeds(*self.pull(), "--pin").strip())
        trimmed = Path(self.succeeds(*self.pull(), "--pin", "--exclude", "w", "--exclude", "x").strip())
        self.assert_same(whole, self.original.parent)
        self.assertEqual([path.name for path in trimmed.iterdir()], ["notes"])
        self.succeeds(*self.pull(), "--unpin", "--exclude", "x", "--exclude", "w")
        self.assertEqual([(path.parent / "pinned").exists() for path in (whole, trimmed)], [True, False])

    def test_serve_excludes_a_hugging_face_model_by_its_id(self) -> None:
        repository = write_repository(self.store, shared=False)
        self.serve("--exclude", "org/m")
        for name in ("org/m", f"{repository.name}/blobs/weights"):
            self.fails(1, "No such file", *self.pull(name))
        self.assertNotIn("org/m", self.succeeds("list", self.address))

    def test_pull_works_without_fallocate(self) -> None:
        self.serve()
        for error in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            self.cache = self.here / f"cache{error}"
            printed = self.succeeds(*self.pull(), prefix=refusing(error, "fallocate"))
            self.assert_same(Path(printed.strip()), self.original.parent)

    def test_without_fallocate_a_resumed_pull_evicts_for_what_it_still_needs(self) -> None:
        write_noise(self.store / "next", 6 * MIB)
        self.mount(self.cache, "tmpfs", "size=10m")
        self.serve()
        sparse = refusing(errno.EOPNOTSUPP, "fallocate")
        first = self.start(*self.pull(), "--limit", "1kB/s", prefix=sparse)
        self.until(lambda: whole_chunks_in(self.cache, self.original))
        first.stop()
        self.succeeds(*self.pull("next"), prefix=sparse)
        self.assert_same(Path(self.succeeds(*self.pull(), prefix=sparse).strip()), self.original.parent)

    def test_a_read_only_cache_gives_hits_and_refuses_the_rest(self) -> None:
        write_noise(self.store / "next", 10)
        self.mount(self.cache, "tmpfs")
        self.serve()
        printed = self.succeeds(*self.pull())
        subprocess.run(["mount", "-o", "remount,bind,ro", self.cache], check=True)
        self.serve()
        self.assertEqual(self.succeeds(*self.pull(size="30MiB")), printed)
        self.fails(1, "Read-only file system", *self.pull("next"))

    def test_a_silent_store_is_not_waited_for_but_one_with_a_silent_cable_is(self) -> None:
        hosts = self.hosts("up", "open", "open")
        self.address = "10.88.0.1:7480"
        server = self.start("serve", self.store, "--listen", "0.0.0.0:7480", "--no-key", prefix=hosts.on(0))
        server.expect("serving")
        self.succeeds(*self.pull(), prefix=hosts.on(1))
        hosts("mute", 1)
        # A machine that stalls for the probe's time is rightly taken for one that is off.
        self.assertTrue(any('"hit"' in self.succeeds(*self.pull(), "--json", prefix=hosts.on(1)) for _ in range(3)))
        server.process.send_signal(signal.SIGSTOP)
        self.fails(0, "does not answer within 750 ms", *self.pull(), prefix=hosts.on(1))
        hosts("mute", 0)
        self.fails(0, "does not answer within 750 ms", *self.pull(), prefix=hosts.on(1))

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
        self.serve(env=key)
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
