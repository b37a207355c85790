"""Presses Tab in a real bash, on a terminal."""

import os
import pty
import re
import select
import subprocess
from pathlib import Path

from tool import PATIENCE, TOOL, ToolTest

SCRIPT = Path(__file__).resolve().parents[2] / "packaging/usbrdma.bash"
TAB = "\t"
INSERT_ALL = "\x1b*"


class Completion(ToolTest):
    def setUp(self) -> None:
        home = self.folder()
        (home / "hosts.json").touch()
        (home / "bin").mkdir()
        (home / "bin/usbrdma").symlink_to(TOOL)
        # Ctrl-T prints the line as it stands, and clears it.
        (home / ".rc").write_text(f"""source '{SCRIPT}'
            bind -x '"\\C-t": printf "<<%s>>\\n" "$READLINE_LINE"; READLINE_LINE='
            PS1='<<ready>>'""")
        self.terminal, far_end = pty.openpty()
        self.addCleanup(os.close, self.terminal)
        shell = self.enterContext(subprocess.Popen(
            ["bash", "--noprofile", "--rcfile", home / ".rc", "-i"], stdin=far_end, stdout=far_end, stderr=far_end,
            cwd=home, start_new_session=True,
            env={**os.environ, "HOME": str(home), "PATH": f"{home}/bin:{os.defpath}", "TERM": "dumb", "INPUTRC": os.devnull},
        ))
        self.addCleanup(shell.kill)
        os.close(far_end)
        self.read("<<(ready)>>")

    def read(self, pattern: str) -> str:
        seen = ""
        while not (match := re.search(pattern, seen)):
            self.assertTrue(select.select([self.terminal], [], [], PATIENCE)[0], seen)
            seen += os.read(self.terminal, 65536).decode()
        return match[1]

    def line_after(self, keys: str) -> str:
        os.write(self.terminal, f"{keys}\x14".encode())
        return self.read(r"<<(\S*usbrdma .*)>>\r\n")

    def test_every_command_and_option_in_the_help_is_offered(self) -> None:
        commands = re.findall(r"^  ([a-z]+)  ", self.succeeds("--help"), re.MULTILINE)
        self.assertIn("topo", commands)
        self.assertCountEqual(self.line_after(f"usbrdma {INSERT_ALL}").split()[1:], commands)
        self.assertCountEqual(self.line_after(f"usbrdma help {INSERT_ALL}").split()[2:], commands)
        for command in commands:
            listed = re.findall(r"^  (-[-\w,]+)", self.succeeds(command, "--help"), re.MULTILINE)
            offered = self.line_after(f"usbrdma {command} -{INSERT_ALL}").split()[2:]
            self.assertCountEqual(offered, ",".join(listed).split(","))

    def test_values_files_and_what_is_not_ours(self) -> None:
        for typed, added in [
            ("usbrdma doc", "tor "),
            ("~/bin/usbrdma doc", "tor "),
            ("usbrdma topo --json --expect r", "ing "),
            ("usbrdma topo --expect=m", "esh "),
            ("usbrdma bench box-b:7471 --op p", "ingpong "),
            ("usbrdma topo --hostfile h", "osts.json "),
            ("usbrdma sync h", "osts.json "),
            ("usbrdma sync help --js", "on "),
            ("usbrdma run -n 2 -- program --keep", ""),
            ("usbrdma topo --hostfile '$(false) [a,b]' --dr", "y-run "),
        ]:
            self.assertEqual(self.line_after(typed + TAB), typed + added)
