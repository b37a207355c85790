"""What the tests of `sync`, `serve` and `pull` share."""

import filecmp
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tool import PATIENCE, ToolTest

MIB = 1 << 20


def write_noise(path: Path, size: int) -> Path:
    """Contents that depend on the name and the size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(random.Random(f"{path.name}{size}").randbytes(size))
    return path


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
