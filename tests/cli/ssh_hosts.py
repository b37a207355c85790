"""Debian's OpenSSH on test hosts, with keys and settings of its own."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

SSHD = Path("/usr/sbin/sshd")

# Each server is that of an ordinary user, who exists only in its own namespaces.
START = 'mount --bind "$0" /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'


@contextlib.contextmanager
def ssh_servers(
    folder: Path, on: Callable[[int], Sequence[str]], routes: Mapping[int, str], tool: Path
) -> Iterator[str]:
    """Makes each host N of `routes` "box-N", and yields the ssh command with which to reach them.

    A route is an address, or "ADDRESS via JUMP-HOST". Host N's home is the folder "homeN".
    """
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text("box " + (folder / "host_key.pub").read_text())
    config = ""
    with contextlib.ExitStack() as servers:
        for host, route in routes.items():
            address, _, jump = route.partition(" via ")
            config += f"Host box-{host}\nHostName {address}\nProxyJump {jump or 'none'}\n"
            home = folder / f"home{host}"
            home.mkdir()
            users = folder / f"passwd{host}"
            users.write_text(f"tester:*:1000:1000::{home}:/bin/sh\n")
            (folder / f"sshd{host}").write_text(f"""
                HostKey {folder}/host_key
                AuthorizedKeysFile {folder}/user_key.pub
                Port 2222
                PidFile none
                StrictModes no
                PermitUserRC no
                PasswordAuthentication no
                KbdInteractiveAuthentication no
                SetEnv PATH={tool.parent}:/usr/bin:/bin {inherited_variables()}
            """)
            log = folder / f"sshd{host}.log"
            log.touch()
            server = subprocess.Popen([*on(host), "unshare", "--mount", "sh", "-c", START, users,
                                       SSHD, "-D", "-E", log, "-f", folder / f"sshd{host}"],
                                      stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            servers.callback(server.wait)
            servers.callback(kill_with_descendants, server.pid)
            deadline = time.monotonic() + 60
            while "listening" not in log.read_text():
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.01)
        (folder / "ssh_config").write_text(f"""{config}
            Host *
            Port 2222
            User tester
            HostKeyAlias box
            UserKnownHostsFile {folder}/known_hosts
            IdentityFile {folder}/user_key
            IdentitiesOnly yes
            IdentityAgent none
            KexAlgorithms curve25519-sha256
        """)
        yield shlex.join(["ssh", "-F", str(folder / "ssh_config")])


def inherited_variables() -> str:
    names = ("USBRDMA_BACKEND", "ASAN_OPTIONS", "UBSAN_OPTIONS")
    return " ".join(f'"{name}={os.environ[name]}"' for name in names if name in os.environ)


def kill_with_descendants(process: int) -> None:
    """A session whose cable was pulled would outlive its server."""
    children = subprocess.run(["pgrep", "--parent", str(process)], capture_output=True, check=False)
    for child in children.stdout.split():
        kill_with_descendants(int(child))
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, signal.SIGKILL)
