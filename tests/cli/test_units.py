"""The systemd units, as Meson would install them."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tool import TOOL, ToolTest

BUILD = Path(TOOL).parents[2]


class Units(ToolTest):
    def unit(self, name: str) -> str:
        """Its text, with the tool under test in place of the installed one."""
        installed = json.loads((BUILD / "meson-info/intro-installed.json").read_text())
        built = BUILD / f"packaging/usbrdma-{name}@.service"
        self.assertTrue(installed[str(built)].endswith(f"/lib/systemd/system/{built.name}"))
        return built.read_text().replace(installed[TOOL], TOOL)

    def command(self, name: str, **changes: str) -> list[str]:
        """The arguments that systemd would give the tool."""
        settings = dict(re.findall(r"^(\w+)=(.*)", self.unit(name), re.MULTILINE))
        variables = dict(each.split("=", 1) for each in shlex.split(settings["Environment"])) | changes
        line = re.sub(r"\$\{(\w+)\}", lambda match: shlex.quote(variables[match[1]]), settings["ExecStart"])
        return shlex.split(re.sub(r"\$(\w+)", lambda match: variables[match[1]], line))[1:]

    def test_systemd_finds_nothing_wrong(self) -> None:
        if not shutil.which("systemd-analyze"):
            print(f"SKIPPED: {self.id()} needs systemd-analyze")
            self.skipTest("no systemd")
        for name in "serve", "exec":
            path = self.folder() / f"usbrdma-{name}@root.service"
            path.write_text(self.unit(name))
            done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True, check=False)
            # A setting that it does not know is only a warning.
            self.assertEqual((done.returncode, re.findall(".*usbrdma.*", done.stdout + done.stderr)), (0, []))

    def test_the_store_serves_with_its_users_key_and_not_without(self) -> None:
        home = self.folder()
        (home / "models").mkdir()
        user = {"HOME": str(home), "XDG_CONFIG_HOME": ""}
        at_home = [*self.hosts("hosts", 1).on(0), "env", "--chdir", str(home)]
        self.fails(1, "without a key", *self.command("serve"), env=user, prefix=at_home)
        self.succeeds("keygen", env=user)
        self.start(*self.command("serve"), env=user, prefix=at_home).expect("serving models on 0.0.0.0:7480")

    def test_the_worker_runs_under_exec(self) -> None:
        # The worker is the tool, since a library with a sanitizer needs a program that has it too.
        command = self.command("exec", COMMAND=f"{TOOL} --version", OPTIONS="--no-key")
        done = self.start(*command, env={"LD_DEBUG": "libs"}).wait()
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, "calling init: .*libusbrdma-preload.so")
