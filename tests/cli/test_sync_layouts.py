"""`sync` of models as people keep them: behind links, with clutter, and with shards missing."""

import errno
import json
import os

from model_files import MIB, bytes_stored, refusing, write_noise, write_repository
from sync_ranks import RanksTest


class LayoutTest(RanksTest):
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
