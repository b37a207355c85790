"""Copying model weights with `usbrdma sync`. The files go in $TMPDIR, or else /var/tmp."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import Row, Target, Trial
from harness.bed import Failed
from peers import sockets

MIB = 1 << 20
GIB = 1 << 30
PORT = 7481


def write_uncached(path: Path, size: int) -> None:
    block = bytearray(os.urandom(min(size, 8 * MIB)))
    with path.open("wb") as file:
        for offset in range(0, size, len(block)):
            block[:8] = offset.to_bytes(8, "little")
            file.write(block[: size - offset])
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def model(files: int, size: int) -> Iterator[Path]:
    """A folder in which `0` is a model that is not in the page cache, and `N` is for host N."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as name:
        source = Path(name) / "0"
        source.mkdir()
        for number in range(files):
            write_uncached(source / f"{number}.safetensors", size // files)
        yield Path(name)


def check_copies(folder: Path, receivers: int) -> None:
    for host in range(1, receivers + 1):
        if subprocess.run(["diff", "-rq", folder / "0", folder / str(host)], check=False).returncode:
            raise Failed(f"the copy on host {host} differs")


def size_for(trial: Trial) -> int:
    """About what cables of 1 Gb/s carry in the trial's time."""
    return int(trial.seconds * len(trial.bed.rates) * 120) * MIB


def lay_cables(trial: Trial, receivers: int, shape: str = "chain") -> None:
    if receivers > 1:
        trial.bed.cables("down")
        trial.bed.cables(shape, receivers + 1, trial.bed.rates[0])


def rate_and_time(size: int, start: float) -> dict[str, float]:
    seconds = time.monotonic() - start
    return {"Gb/s": size * 8 / seconds / 1e9, "s": seconds}


def sync(trial: Trial, receivers: int = 1, files: int = 4, size: int = 0,
         shape: str = "chain") -> dict[str, float]:
    """Timed from the start of the first process to the end of the last."""
    size = size or size_for(trial)
    tool, meter = trial.tool, trial.need("time")
    lay_cables(trial, receivers, shape)
    with model(files, size) as folder:
        start = time.monotonic()
        ranks = [
            trial.bed.start(
                rank, meter, "--format=%M", f"--output={folder}/kib{rank}",
                tool, "sync", folder / str(rank), "--no-key",
                env={"USBRDMA_RANK": str(rank), "USBRDMA_SIZE": str(receivers + 1),
                     "USBRDMA_COORDINATOR": f"10.88.{max(rank - 1, 0)}.1:{PORT}"},
            )
            for rank in range(receivers + 1)
        ]
        for process in ranks:
            process.wait(600)
        result = rate_and_time(size, start)
        trial.bed.check_counters(size)
        check_copies(folder, receivers)
        return {**result, "MiB": max(int(p.read_text()) for p in folder.glob("kib*")) / 1024}


def make_repository(folder: Path, revisions: int) -> int:
    """Turns the model `0` into org/name in the Hugging Face cache `0`. Returns its blobs' bytes."""
    hub = folder / "0"
    repository, shared = hub / "models--org--name", hub / "blobs/00"
    files = sorted(hub.iterdir())
    for made in (shared, repository / "blobs", repository / "refs"):
        made.mkdir(parents=True)
    (hub / "blobs/.huggingface-shared-blobs").write_text("1\n")
    (repository / "refs/main").write_text("0")
    for file in files:
        file.rename(shared / file.stem)
        (repository / "blobs" / file.stem).symlink_to(f"../../blobs/00/{file.stem}")
        for revision in range(revisions):
            name = repository / f"snapshots/{revision}" / file.name
            name.parent.mkdir(parents=True, exist_ok=True)
            name.symlink_to(f"../../blobs/{file.stem}")
    return sum(blob.stat().st_size for blob in shared.iterdir())


def hugging_face(trial: Trial) -> dict[str, float]:
    """What the source put on the cable, packet headers included, for each byte of the blobs."""
    with model(4, size_for(trial)) as folder:
        blobs = make_repository(folder, revisions=2)
        ranks = [
            trial.bed.start(rank, trial.tool, "sync", "org/name", "--no-key",
                            env={"USBRDMA_RANK": str(rank), "USBRDMA_SIZE": "2",
                                 "USBRDMA_COORDINATOR": f"10.88.0.1:{PORT}",
                                 "HF_HUB_CACHE": str(folder / str(rank))})
            for rank in range(2)
        ]
        for process in ranks:
            process.wait(600)
        trial.bed.check_counters(blobs)
        if subprocess.run(["diff", "-rq", *folder.glob("[01]/models--*")], check=False).returncode:
            raise Failed("the copy differs")
        sent = int(trial.bed.cables("bytes", 0).split()[1])
        stored = sum(path.lstat().st_size for path in (folder / "1").rglob("*") if path.is_file())
        return {"moved/blobs": sent / blobs, "stored/blobs": stored / blobs}


def rsync(trial: Trial, receivers: int = 1) -> dict[str, float]:
    """From its daemon, so with no ssh, and hop by hop. It does not wait for the disk."""
    program, size = trial.need("rsync"), size_for(trial)
    lay_cables(trial, receivers)
    with model(4, size) as folder:
        config = folder / "rsyncd.conf"
        config.write_text(f"use chroot = no\nuid = {os.getuid()}\ngid = {os.getgid()}\n"
                          f"log file = {folder}/log\n[all]\npath = {folder}\n")
        for host in range(receivers):
            trial.bed.serve(host, PORT, program, "--daemon", "--no-detach", f"--port={PORT}",
                            f"--config={config}")
        start = time.monotonic()
        for host in range(receivers):
            trial.bed.start(host + 1, program, "--recursive", "--whole-file",
                            f"rsync://10.88.{host}.1:{PORT}/all/{host}/", folder / str(host + 1)).wait()
        result = rate_and_time(size, start)
        check_copies(folder, receivers)
        return result


def limit(trial: Trial) -> dict[str, float]:
    """The least of plain sockets on every cable, direct reads, and direct writes that are synced.

    The disk gets its best case: four files in flight, whose space has been reserved.
    """
    files, block = 4, 16 * MIB
    count = max(1, size_for(trial) // files // block)
    size = files * count * block
    rates = {"link Gb/s": sockets.limit(trial)["Gb/s"]}
    with model(files, size) as folder:
        steps = {"read": ["if=FILE", "of=/dev/null", "iflag=direct"],
                 "write": ["if=/dev/zero", "of=FILE.new", "oflag=direct,dsync", "conv=notrunc"]}
        originals = list(folder.glob("0/*"))
        for file in originals:
            with open(f"{file}.new", "wb") as new:
                os.posix_fallocate(new.fileno(), 0, count * block)
        for name, arguments in steps.items():
            start = time.monotonic()
            copies = [
                trial.bed.start(0, "dd", f"bs={block}", f"count={count}",
                                *(word.replace("FILE", str(file)) for word in arguments))
                for file in originals
            ]
            for copy in copies:
                copy.wait()
            rates[f"disk {name} Gb/s"] = rate_and_time(size, start)["Gb/s"]
    return {"Gb/s": min(rates.values()), **rates}


SHAPES = {
    "1GiB": partial(sync, files=1, size=GIB),
    "10GiB": partial(sync, files=1, size=10 * GIB),
    "10000-files": partial(sync, files=10_000, size=10_000 * 5_000),
}

ROWS = [
    Row("models/one", "A model to one receiver on 4 × 1 Gb/s", cables=["1gbit"] * 4, rounds=3,
        seconds=5, contenders={"sync": sync, "limit": limit, "rsync": rsync},
        targets=[Target("sync", "Gb/s", ">=", 0.9, ["limit"])]),
    Row("models/chain", "A model along a chain of 1 Gb/s cables", cables=["1gbit"], rounds=3,
        seconds=5,
        contenders={"three": partial(sync, receivers=3), "one": sync,
                    "rsync-three": partial(rsync, receivers=3)},
        targets=[Target("three", "s", "<=", 1.2, ["one"])]),
    # The hosts share one disk, which must write at 4.3 Gb/s for the target to hold. `limit` shows it.
    Row("models/ring", "A model to three receivers on a ring of 1 Gb/s cables", cables=["1gbit"],
        rounds=3, seconds=5,
        contenders={"three": partial(sync, receivers=3, shape="ring"), "one": sync,
                    "limit": limit},
        targets=[Target("three", "s", "<=", 0.7, ["one"])]),
    Row("models/hugging-face", "A Hugging Face repository with two revisions, on 1 Gb/s",
        cables=["1gbit"], rounds=1, seconds=5, contenders={"sync": hugging_face},
        targets=[Target("sync", "moved/blobs", "<=", 1.01)]),
    Row("models/memory", "Peak memory of a rank, on an open cable (needs 20 GiB of disk)",
        cables=["open"], rounds=1, contenders=SHAPES, on_request=True,
        targets=[Target(name, "MiB", "<=", 256) for name in SHAPES]),
]
