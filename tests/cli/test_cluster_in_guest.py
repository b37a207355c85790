"""`doctor` and `topo` on real RDMA devices. It runs in scripts/rdma-guest."""

import json

from tool import TOOL, ToolTest

PROVIDERS = "/usr/lib/x86_64-linux-gnu/libibverbs"
PROVIDER_LIST = "/etc/libibverbs.d"
NODES = "/dev/infiniband"


def without(folder: str) -> list[str]:
    """A prefix that hides what is in `folder` from one command."""
    return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]


class ClusterInGuest(ToolTest):
    def test_doctor_tells_a_missing_provider_from_a_missing_device_node(self) -> None:
        for prefix, status, expected in (
            (["env"], 0, ("ok", "port")),
            (without(PROVIDERS), 1, ("error", "provider")),
            (without(NODES), 1, ("error", "device-node")),
        ):
            done = self.start("doctor", "--json", prefix=prefix).wait()
            first = next(each for each in json.loads(done.stdout)["findings"] if each["subject"] == "rxe0")
            self.assertEqual(((first["level"], first["check"]), done.returncode), (expected, status))

    def test_the_fall_to_tcp_is_announced_once(self) -> None:
        command = ("run", "-n", 2, "--", TOOL, "topo", "--seconds", 0.01)
        for folder in (PROVIDER_LIST, NODES):
            done = self.start(*command, env={"USBRDMA_LANES": "verbs,tcp"}, prefix=without(folder)).wait()
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertRegex(done.stdout, r" tcp +up ")
            warnings = [line for line in done.stderr.splitlines() if "usbrdma warn: using TCP" in line]
            self.assertEqual(len(warnings), 1, done.stderr)
            self.assertRegex(warnings[0], r"rxe\d.*usbrdma doctor")

    def test_topo_finds_which_rdma_device_reaches_which(self) -> None:
        script = 'USBRDMA_LANES=verbs:rxe$USBRDMA_RANK exec "$0" topo --json --seconds 0.01'
        report = json.loads(self.succeeds("run", "-n", 2, "--no-prefix", "--", "sh", "-c", script, TOOL))
        (lane,) = report["lanes"]
        self.assertEqual((lane["kind"], lane["from_port"], lane["to_port"]), ("verbs", "rxe0", "rxe1"))
