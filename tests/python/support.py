"""Test hosts, and jobs that run on them."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
JOBS = Path(__file__).parent / "jobs"
CABLES = str(ROOT / "scripts/cables")
#: A virtual environment that has nothing but the package.
CLEAN = Path(os.environ["CLEAN_ENVIRONMENT"])
TOOL = CLEAN / "bin/usbrdma"
STORE_PORT = 29500
PATIENCE = int(os.environ.get("USBRDMA_TEST_PATIENCE", 300))
SEED = int(os.environ.get("USBRDMA_TEST_SEED") or secrets.randbelow(10**9))

os.environ["XDG_CONFIG_HOME"] = os.devnull  # Hides the default key of whoever runs the tests.
# A shell's background job ignores SIGINT, and the jobs that test Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
print(f"USBRDMA_TEST_SEED={SEED}", flush=True)


def cables(*arguments):
    subprocess.run([CABLES, "py", *map(str, arguments)], check=True)


def on_host(host):
    return [CABLES, "py", "exec", str(host)]


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def make_hosts(self, *shape):
        cables(*shape)
        self.addCleanup(cables, "down")

    def start(self, *command, **variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        environment |= {"USBRDMA_TEST_SEED": str(SEED), **{name: str(value) for name, value in variables.items()}}
        log = self.enterContext(tempfile.TemporaryFile("w+"))
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log, cwd=self.folder)
        process.log = log
        self.addCleanup(process.wait)
        self.addCleanup(process.terminate)
        return process

    def finish(self, *processes, statuses=None):
        """Waits for all, and returns what each printed."""
        statuses = statuses or [0] * len(processes)
        deadline = time.monotonic() + PATIENCE
        while any(each.poll() is None for each in processes) and time.monotonic() < deadline:
            if any(each.returncode not in (None, wanted) for each, wanted in zip(processes, statuses, strict=True)):
                deadline = min(deadline, time.monotonic() + 3)
            time.sleep(0.02)
        outputs = []
        for process in processes:
            process.log.seek(0)
            outputs.append(process.log.read())
        self.assertEqual([each.returncode for each in processes], statuses, "\n".join(outputs))
        return outputs

    def script(self, text, **variables):
        return self.finish(self.start(sys.executable, "-c", text, **variables))[0]

    def with_variables(self, size, *command, **variables):
        """Starts the ranks of a job on loopback, with no launcher."""
        place = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": STORE_PORT, "GLOO_SOCKET_IFNAME": "lo"}
        return [self.start(sys.executable, *command, RANK=rank, **place, **variables) for rank in range(size)]

    def with_torchrun(self, size, store, *command):
        """Starts a rank on each host."""
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", size, "--master-addr", store]
        return [
            self.start(*on_host(host), *launcher, "--node-rank", host, *command, CABLES=CABLES) for host in range(size)
        ]
