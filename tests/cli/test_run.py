import os
import signal
import subprocess
import time
from pathlib import Path

from tool import PATIENCE, TOOL, Running, ToolTest


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Run(ToolTest):
    def shell(self, ranks: int, script: str, *options: object) -> Running:
        return self.start("run", "-n", ranks, *options, "--", "sh", "-c", script)

    def assert_ends(self, pid: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while is_alive(pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertFalse(is_alive(pid))

    def test_the_meeting_point_keeps_to_the_given_ports(self) -> None:
        ports = {"USBRDMA_PORTS": "17980-17980"}
        done = self.start("run", "-n", 1, "--", "sh", "-c", "echo $USBRDMA_COORDINATOR", env=ports).wait()
        self.assertEqual(done.stdout, "[0] 127.0.0.1:17980\n")

    def test_each_rank_gets_its_number_and_the_same_meeting_point(self) -> None:
        done = self.shell(3, "echo $USBRDMA_RANK/$USBRDMA_SIZE; echo $USBRDMA_COORDINATOR $USBRDMA_JOB >&2").wait()
        self.assertEqual(done.returncode, 0)
        self.assertEqual(sorted(done.stdout.splitlines()), ["[0] 0/3", "[1] 1/3", "[2] 2/3"])
        (meeting,) = {line[4:] for line in done.stderr.splitlines()}
        self.assertRegex(meeting, r"^127\.0\.0\.1:\d+ \S+$")

    def test_arguments_reach_the_ranks_untouched(self) -> None:
        arguments = ["[a,b]", "", "--", "-n", "$HOME; x", "doctor", "--help", "++"]
        output = self.succeeds("run", "-n", 1, "--no-prefix", "--", "printf", "%s\\n", *arguments)
        self.assertEqual(output.splitlines(), arguments)

    def test_lines_of_different_ranks_never_mix_and_none_is_lost(self) -> None:
        done = self.shell(4, "printf a; sleep 0.1; echo b; seq 30000; printf last").wait()
        for rank in range(4):
            lines = [line[4:] for line in done.stdout.splitlines() if line.startswith(f"[{rank}] ")]
            self.assertEqual(lines, ["ab", *map(str, range(1, 30001)), "last"])

    def test_only_rank_0_reads_standard_input(self) -> None:
        output = subprocess.check_output([TOOL, "run", "-n", "3", "--", "cat"], input=b"x\n", timeout=PATIENCE)
        self.assertEqual(output, b"[0] x\n")

    def test_the_first_failure_is_returned_and_ranks_that_ignore_sigterm_are_killed(self) -> None:
        done = self.shell(3, "trap '' TERM; [ $USBRDMA_RANK = 1 ] && exit 7; sleep 600", "--grace", 0.1).wait()
        self.assertEqual(done.returncode, 7)
        self.assertEqual(done.stderr, "usbrdma: rank 1 exited with status 7\n")

    def test_with_keep_going_the_others_finish(self) -> None:
        script = "[ $USBRDMA_RANK = 0 ] && kill -9 $$; sleep 0.3; echo finished"
        done = self.shell(2, script, "--keep-going", "--grace", 0).wait()
        self.assertEqual((done.returncode, done.stdout), (137, "[1] finished\n"))
        self.assertIn("rank 0 was ended by signal 9", done.stderr)

    def test_what_a_rank_leaves_behind_is_ended_even_in_another_session(self) -> None:
        done = self.shell(1, "sleep 600 & echo $!; setsid sleep 600 & echo $!; sleep 0.2", "--no-prefix").wait()
        self.assertEqual(done.returncode, 0)
        self.assertEqual([is_alive(int(pid)) for pid in done.stdout.split()], [False, False])

    def test_no_descendant_outlives_the_tool_however_it_is_ended(self) -> None:
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            running = self.shell(2, "sleep 600 & echo $$ $!; wait")
            pids = [pid for rank in (0, 1) for pid in running.expect(rf"^\[{rank}\] (\d+) (\d+)").groups()]
            os.kill(int(pids[0]), signal.SIGSTOP)
            running.process.send_signal(number)
            self.assertEqual(running.wait().returncode, status)
            for pid in pids:
                self.assert_ends(int(pid))

    def test_mistakes_in_the_command_line_are_named(self) -> None:
        self.fails(127, "cannot start '/no/such/program'", "run", "-n", 2, "--", "/no/such/program")
        self.fails(126, "Permission denied", "run", "-n", 1, "--", "/dev/null")
        self.fails(2, "--ranks", "run", "-n", 0, "--", "true")
        self.fails(2, "command is required", "run", "-n", 2)
        self.fails(2, "put -- before the command", "run", "-n", 2, "ls", "-l")
