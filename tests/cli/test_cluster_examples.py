"""The examples that need a group, under `usbrdma run` and under the real mpirun."""

import os
import re
import shutil
import subprocess

from tool import PATIENCE, TOOL, ToolTest

EXAMPLES = os.environ["USBRDMA_EXAMPLES"]
MATCH = "the logits match those of one process"


class ClusterExamples(ToolTest):
    def mpirun(self, ranks: int, *command: str) -> str:
        if shutil.which("mpirun") is None:
            print(f"SKIPPED: {self.id()} needs Open MPI")
            self.skipTest("no mpirun")
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
        return subprocess.check_output(["mpirun", *options, *command], text=True, timeout=PATIENCE)

    def test_tensor_parallel_decoding_matches_one_process_with_uneven_shares(self) -> None:
        output = self.succeeds("run", "-n", 3, "--", f"{EXAMPLES}/tensor_parallel", 6)
        self.assertRegex(output, r"6 tokens on 3 ranks: [\d.]+ tokens a second")
        self.assertIn(MATCH, output)

    def test_the_router_requeues_the_job_of_each_worker_that_dies(self) -> None:
        done = self.start("run", "-n", 4, "--keep-going", "--", f"{EXAMPLES}/agent_router", 1, 3).wait()
        self.assertIn("110 jobs answered, 2 requeued", done.stdout, done.stderr)
        self.assertEqual(sorted(re.findall(r"^usbrdma: rank (\d)", done.stderr, re.MULTILINE)), ["1", "3"])
        self.assertEqual(done.returncode, 137)

    def test_the_router_serves_urgent_jobs_first(self) -> None:
        output = self.succeeds("run", "-n", 2, "--", f"{EXAMPLES}/agent_router")
        urgent, bulk = map(float, re.findall(r"(?:urgent|bulk) ([\d.]+) ms", output))
        self.assertLess(urgent, bulk)

    def test_the_router_gives_up_when_no_worker_is_left(self) -> None:
        self.fails(137, "every worker has died", "run", "-n", 2, "--keep-going", "--", f"{EXAMPLES}/agent_router", 1)

    def test_each_rank_of_the_heap_example_gets_its_block(self) -> None:
        output = self.succeeds("run", "-n", 3, "--", f"{EXAMPLES}/symmetric_heap")
        self.assertEqual(sorted(re.findall(r"rank (\d) drew ticket 0, .* rank (\d)", output)), [("0", "2"), ("1", "0"), ("2", "1")])

    def test_examples_and_topo_run_unchanged_under_mpirun(self) -> None:
        self.assertIn(MATCH, self.mpirun(2, f"{EXAMPLES}/tensor_parallel", "2"))
        self.assertIn("110 jobs answered, 0 requeued", self.mpirun(3, f"{EXAMPLES}/agent_router"))
        self.assertIn("no faults", self.mpirun(2, TOOL, "topo", "--expect", "mesh", "--seconds", "0.01"))
