"""`sync` of models as people keep them: behind links, with clutter, and with shards missing."""

import errno
import json
import os
import random
from pathlib import Path

from model_files import MIB, bytes_stored, refusing, write_noise, write_repository
from sync_ranks import RanksTest


def lay_out(folder: Path, layout: dict[str, str | bytes]) -> None:
    """Bytes are a file's contents, and text is where a link leads."""
    for name, value in layout.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, bytes):
            (folder / name).write_bytes(value)
        else:
            (folder / name).symlink_to(value)


def lay_out_at_random(chance: random.Random, folder: Path, disk: Path) -> None:
    """The same names every time, in a folder, a linked folder and one on another disk."""
    for each in (folder / "v2", disk):
        each.mkdir(parents=True)
    lay_out(folder, {"latest": "v2", "m": str(disk)})
    names = [folder / "a", folder / "b", folder / "c", folder / "latest/w", folder / "v2/x", disk / "w", disk / "x"]
    chance.shuffle(names)
    for count, name in enumerate(names):
        kind = chance.random() if count else 0
        if kind < 0.3:
            name.write_bytes(chance.choice([b"one", b"two"]))
        elif kind < 0.4:
            name.hardlink_to(chance.choice(names[:count]).resolve())
        else:
            name.symlink_to(chance.choice(names[:count]))


class LayoutTest(RanksTest):
    def sync_and_compare(self, *options: str) -> None:
        self.reports(self.start_ranks(2, *options))
        self.assert_same(self.paths[1], self.source)

    def test_a_file_is_not_replaced_by_its_name_in_a_linked_folder(self) -> None:
        lay_out(self.source, {"latest": "v2", "v2/w": b"new", "old": b"old"})
        lay_out(self.paths[1], {"latest": "v2", "v2/w": "../old", "old": b"old"})
        self.sync_and_compare()

    def test_links_that_were_turned_round_make_no_loop(self) -> None:
        lay_out(self.source, {"latest": "model", "model": b"one"})
        lay_out(self.paths[1], {"model": "latest", "latest": "v1", "v1": b"one"})
        self.reports(self.start_ranks(2))
        self.assertEqual([(self.paths[1] / name).read_bytes() for name in ("model", "latest")], [b"one"] * 2)

    def test_a_link_to_a_file_that_changes_on_another_disk_does_not_stay(self) -> None:
        lay_out(self.source, {"current": b"old", "m/w": b"new"})
        lay_out(self.here, {"disk/w": b"old", "1/m": "../disk", "1/current": "m/w"})
        self.sync_and_compare("--follow-links")

    def test_every_name_gets_its_contents_whatever_links_either_side_has(self) -> None:
        chance = self.seeded()
        for case in range(60):
            for rank in range(2):
                lay_out_at_random(chance, self.paths[rank] / str(case), self.here / f"disk{rank}/{case}")
        for _ in range(2):
            self.sync_and_compare("--follow-links")

    def test_room_is_counted_on_the_disk_that_a_file_goes_to(self) -> None:
        write_noise(self.here / "disk0/w", 4 * MIB)
        lay_out(self.source, {"current": "m/w", "m": "../disk0"})
        self.mount(self.paths[1], "tmpfs", "size=1m")
        (self.here / "disk1").mkdir()
        lay_out(self.paths[1], {"m": "../disk1"})
        self.sync_and_compare("--follow-links")

    def test_a_ref_changes_only_once_its_snapshot_has_its_links(self) -> None:
        self.source = self.paths[0] = write_repository(self.source, shared=False)
        lay_out(self.paths[1], {"refs/main": b"older"})
        self.all_fail(self.start_ranks(2, prefix=refusing(errno.EIO, "link", "symlink")), "make the link")
        self.assertEqual((self.paths[1] / "refs/main").read_text(), "older")
        self.sync_and_compare()

    def test_a_hugging_face_repository_moves_and_is_stored_once(self) -> None:
        for shared in (False, True):
            self.paths = [write_repository(self.here / f"hub{shared}", shared, revisions=2),
                          self.here / f"copy{shared}"]
            report = self.reports(self.start_ranks(2))[1]
            self.assertEqual([report["bytes_received"], bytes_stored(self.paths[1])], [3 * MIB + 14] * 2)
            self.assert_same(self.paths[1], self.paths[0])
            self.assertEqual(os.readlink(self.paths[1] / "snapshots/rev1/model.safetensors"),
                             "../../blobs/weights")

    def test_shared_blobs_count_only_in_a_folder_that_is_marked(self) -> None:
        self.paths[0] = write_repository(self.source, shared=True) / "snapshots/rev0"
        self.reports(self.start_ranks(2))
        self.assert_same(self.paths[1], self.paths[0])
        (self.source / "blobs/.huggingface-shared-blobs").unlink()
        self.all_fail(self.start_ranks(2), "leads outside")

    def test_a_file_system_without_links_gets_copies_and_the_wire_still_one(self) -> None:
        write_noise(self.source / "w", 2 * MIB + 1)
        (self.source / "soft").symlink_to("w")
        (self.source / "hard").hardlink_to(self.source / "w")
        for number, (calls, copies) in enumerate([(["link"], 1), (["symlink"], 1), (["link", "symlink"], 3)]):
            self.paths[1] = self.here / f"copy{number}"
            report = self.reports(self.start_ranks(2, prefix=refusing(errno.EPERM, *calls)))[1]
            self.assertEqual(report["bytes_received"], 2 * MIB + 1)
            self.assertEqual(bytes_stored(self.paths[1]), copies * (2 * MIB + 1))
            self.assert_same(self.paths[1], self.source)

    def test_each_missing_shard_is_named_wherever_it_lies(self) -> None:
        for name in ("a/b/m-00002-of-00003.gguf", "whole-00001-of-00001.gguf", "vae/one.safetensors"):
            write_noise(self.source / name, 10)
        index = {"weight_map": {"x": "one.safetensors", "y": "zwei \u00fc.safetensors"}}
        (self.source / "vae/model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (self.source / "cut.safetensors.index.json").write_text('{"weight_map": {"x"')
        ranks = self.start_ranks(2)
        warnings = ranks[0].wait().stderr.splitlines()
        self.reports(ranks[1:])
        self.assertEqual(len(warnings), 3, warnings)
        self.assertRegex(warnings[0], 'a/b/.* needs "m-00001-of-00003.gguf", "m-00003-of-00003.gguf"$')
        self.assertRegex(warnings[1], "cannot check the shards of .*cut.safetensors")
        self.assertRegex(warnings[2], 'vae/.* needs "zwei \u00fc.safetensors"$')

    def test_what_is_excluded_stays_behind_with_its_blobs_and_so_does_lost_and_found(self) -> None:
        self.paths[0] = write_repository(self.source, shared=False)
        write_noise(self.paths[0] / "lost+found/#12", 10)
        write_noise(self.paths[0] / "snapshots/.git/objects", 10)
        (self.paths[0] / "a").symlink_to("nowhere")
        patterns = [word for pattern in (".git", "*.safetensors", "[ab]") for word in ("--exclude", pattern)]
        self.reports(self.start_ranks(2, *patterns))
        copied = sorted(path.name for path in self.paths[1].rglob("*"))
        self.assertEqual(copied, ["blobs", "config", "config.json", "main", "refs", "rev0", "snapshots"])

    def test_links_to_another_disk_need_the_flag_on_either_side(self) -> None:
        for rank in range(2):
            (self.here / f"disk{rank}").mkdir()
            self.paths[rank].mkdir()
            (self.paths[rank] / "m").symlink_to(self.here / f"disk{rank}")
        write_noise(self.here / "disk0/w", 10)
        self.all_fail(self.start_ranks(2), "leads outside .*--follow-links")
        self.reports(self.start_ranks(2, "--follow-links"))
        self.assert_same(self.here / "disk1", self.here / "disk0")
        (self.here / "disk0/loop").symlink_to(self.here / "disk0")
        self.all_fail(self.start_ranks(2, "--follow-links"), "loop.*Too many levels")
