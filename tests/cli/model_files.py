"""What the tests of `sync`, `serve` and `pull` share."""

import filecmp
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tool import PATIENCE, ToolTest

MIB = 1 << 20


def write_noise(path: Path, size: int) -> Path:
    """Contents that depend on the name and the size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(random.Random(os.fsencode(f"{path.name}{size}")).randbytes(size))
    return path


def write_repository(hub: Path, shared: bool, revisions: int = 1) -> Path:
    """org/m as huggingface_hub caches it: since 1.32 with `shared` blobs. Its weights have 3 MiB."""
    repository = hub / "models--org--m"
    write_noise(repository / "blobs/config", 10)
    write_noise(hub / "blobs/ee/eeee" if shared else repository / "blobs/weights", 3 * MIB)
    if shared:
        (hub / "blobs/.huggingface-shared-blobs").write_text("1\n")
        (repository / "blobs/weights").symlink_to("../../blobs/ee/eeee")
    for number in range(revisions):
        snapshot = repository / f"snapshots/rev{number}"
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").symlink_to("../../blobs/config")
        (snapshot / "model.safetensors").symlink_to("../../blobs/weights")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("rev0")
    return repository


def bytes_stored(folder: Path) -> int:
    files = (path.lstat() for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum({status.st_ino: status.st_size for status in files}.values())


def refusing(error: int, *calls: str) -> list[str]:
    """For the `prefix` of `ToolTest.start`."""
    return [sys.executable, str(Path(__file__).with_name("refuse_calls.py")), str(error), ",".join(calls)]


def whole_chunks_in(folder: Path, original: Path) -> int:
    """How many mebibytes of `original` a partial file in `folder` holds."""
    right = original.read_bytes()
    try:
        held = b"".join(path.read_bytes() for path in folder.glob("**/.usbrdma-*.part"))
    except FileNotFoundError:
        return 0
    return sum(held[at : at + MIB] == right[at : at + MIB] for at in range(0, len(right), MIB))


class ModelTest(ToolTest):
    def setUp(self) -> None:
        # /tmp may be in memory, where O_DIRECT and the page cache mean nothing.
        self.here = Path(self.enterContext(tempfile.TemporaryDirectory(dir="/var/tmp"))).resolve()

    def seeded(self) -> random.Random:
        seed = int(os.environ.get("USBRDMA_TEST_SEED", random.getrandbits(32)))
        print(f"USBRDMA_TEST_SEED={seed}")
        return random.Random(seed)

    def mount(self, folder: Path, kind: str, options: str = "rw") -> Path:
        if os.geteuid() != 0:
            print(f"SKIPPED: {self.id()} needs root or user namespaces")
            self.skipTest("cannot mount")
        folder.mkdir()
        subprocess.run(["mount", "-t", kind, "-o", options, kind, folder], check=True)
        self.addCleanup(lambda: subprocess.run(["umount", "--lazy", folder], check=True))
        return folder

    def key(self, name: str) -> dict[str, str]:
        self.succeeds("keygen", self.here / name)
        return {"USBRDMA_KEY_FILE": str(self.here / name)}

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.assertLess(time.monotonic(), deadline, "it never happened")
            time.sleep(0.02)

    def assert_same(self, copy: Path, original: Path) -> None:
        if original.is_dir():
            self.assertEqual(sorted(os.listdir(copy)), sorted(os.listdir(original)))
            for name in os.listdir(original):
                self.assert_same(copy / name, original / name)
        else:
            filecmp.clear_cache()
            self.assertTrue(filecmp.cmp(copy, original, shallow=False), f"{copy} differs")
