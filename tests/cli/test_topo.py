import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tool import Finished, Hosts, ToolTest

TRIANGLE = [[None, "cable0", "cable2"], ["cable0", None, "cable1"], ["cable2", "cable1", None]]
QUICK = ("--min-rate", "1mbit", "--seconds", 0.02)


def hostfile(matrix: list[Any]) -> dict[str, Any]:
    return {"backend": "jaccl", "hosts": [{"ssh": f"box-{i}", "ips": [], "rdma": row} for i, row in enumerate(matrix)]}


class Topo(ToolTest):
    def file(self, content: object) -> Path:
        path = self.folder() / "hosts.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
        return path

    def survey(self, hosts: Hosts, size: int, status: int, *arguments: object) -> Finished:
        """Runs topo along a chain or ring, in which a host knows only the one before it."""
        ranks = [
            self.start("topo", *arguments, prefix=hosts.on(rank), env={
                "USBRDMA_RANK": str(rank),
                "USBRDMA_SIZE": str(size),
                "USBRDMA_COORDINATOR": f"10.88.{max(rank - 1, 0)}.1:7471",
            })
            for rank in range(size)
        ]
        results = [rank.wait() for rank in ranks]
        self.assertEqual([each.returncode for each in results], [status] * size, results)
        self.assertEqual([each.stdout for each in results[1:]], [""] * (size - 1))
        return results[0]

    def faults(self, hosts: Hosts, size: int, *arguments: object) -> list[str]:
        report = json.loads(self.survey(hosts, size, 1, "--json", *arguments).stdout)
        return [f"{each['kind']}: {each['message']}" for each in report["faults"]]

    def test_a_ring_that_matches_its_hostfile_shows_each_cable_and_passes(self) -> None:
        hosts = self.hosts("ring", 3, "100mbit/32kb")
        plan = self.file(hostfile(TRIANGLE))
        done = self.survey(hosts, 3, 0, "--json", "--hostfile", plan, "--min-rate", "1mbit")
        lanes = json.loads(done.stdout)["lanes"]
        self.assertEqual(
            [(lane["from"], lane["from_port"], lane["to"], lane["to_port"]) for lane in lanes],
            [(0, "cable0", 1, "cable0"), (0, "cable2", 2, "cable2"), (1, "cable1", 2, "cable1")],
        )
        for lane in lanes:
            self.assertLess(lane["bytes_per_second"], 20e6)
            self.assertGreater(lane["round_trip_seconds"], 0)

    def test_a_slow_cable_is_flagged_beside_a_fast_one_to_the_same_rank(self) -> None:
        hosts = self.hosts("up", "200mbit/32kb", "20mbit/32kb")
        output = self.survey(hosts, 2, 1).stdout
        self.assertRegex(output, r"(?m)^0 \S+ cable0 +1 \S+ cable0 +tcp +up +[\d.]+ Mb/s +[\d.]+ .?s$")
        self.assertRegex(output, r"\n\nslow: cable1 of rank 0 to cable1 of rank 1 carries .*\n$")

    def test_crossed_cables_are_named_with_where_they_lead(self) -> None:
        hosts = self.hosts("ring", 3)
        swapped = [[None, "cable2", "cable0"], *TRIANGLE[1:]]
        found = self.faults(hosts, 3, "--devices", self.file(swapped), *QUICK)
        self.assertEqual(found, [
            "crossed: cable2 of rank 0 should reach cable0 of rank 1, but cable2 of rank 0 reaches cable2 of rank 2",
            "crossed: cable0 of rank 0 should reach cable2 of rank 2, but cable0 of rank 0 reaches cable0 of rank 1",
        ])

    def test_a_missing_cable_is_found_against_a_file_or_a_shape_and_drawn(self) -> None:
        hosts = self.hosts("chain", 3)
        self.assertEqual(
            self.faults(hosts, 3, "--hostfile", self.file(hostfile(TRIANGLE)), *QUICK),
            ["missing: cable2 of rank 0 should reach cable2 of rank 2, but nothing crosses there"],
        )
        drawing = self.survey(hosts, 3, 1, "--dot", "--expect", "ring", *QUICK).stdout
        self.assertRegex(drawing, r'(?s)^graph cluster \{.*1 -- 2 \[taillabel="cable1".*0 -- 2 \[label="missing".*\}\n$')
        self.assertIn("no faults", self.survey(hosts, 3, 0, "--expect", "chain", *QUICK).stdout)
        self.assertIn("describes 1 ranks, but the group has 3", self.survey(hosts, 3, 1, "--devices", self.file([[None]]), *QUICK).stderr)

    def test_one_rank_alone_has_checked_nothing_and_says_so(self) -> None:
        self.fails(1, "no cable was tried", "topo")

    def test_every_form_of_a_file_reads_like_the_clean_one(self) -> None:
        matrix = [[None, ["a", "b"], "c"], [["d", "e"], None, None], [["f"], [], None]]
        clean = json.dumps(hostfile(matrix), indent=1).encode()
        expected = [(0, "a", 1, "d"), (0, "b", 1, "e"), (0, "c", 2, "f")]
        for content in (clean, b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b"\r\n\r\n"), hostfile(matrix)["hosts"], matrix):
            read = json.loads(self.succeeds("topo", "--dry-run", "--json", "--hostfile", self.file(content)))
            self.assertEqual([tuple(cable.values()) for cable in read["cables"]], expected)

    def test_a_malformed_file_is_refused_with_the_place_and_the_cause(self) -> None:
        for content, words in [
            (b"", "the file is empty"),
            (b"box-a slots=1\n", "not an MLX hostfile"),
            (b'{"hosts":\n[{"ssh": "a"},]}', "line 2"),
            (b'[{"ssh": "a", "ssh": "b"}]', '"ssh" is given twice'),
            (b"[" * 100_000, "nested too deeply"),
            ("[[null]]".encode("utf-16"), "not UTF-8"),
            ({"backend": "ring"}, '"hosts" is missing'),
            ({"hosts": []}, "at least one host"),
            ([{"ips": []}], '[0] needs "ssh"'),
            (hostfile([[None, "a"], ["b"]]), "hosts[1].rdma must be a list with one entry for each of the 2"),
            (hostfile([[None, 5], ["b", None]]), "hosts[0].rdma[1] is 5"),
            ([["a", "b"], ["c", None]], "[0][0] must be null"),
            ([[None, ["a", "b"]], ["c", None]], "rank 0 lists 2 devices that lead to rank 1, which lists 1"),
        ]:
            with self.subTest(words):
                self.fails(1, words, "topo", "--hostfile", self.file(content))
        self.fails(1, "/no/such/file: No such file", "topo", "--hostfile", "/no/such/file")
        self.fails(1, "Is a directory", "topo", "--hostfile", self.folder())


class TopoBesideALan(ToolTest):
    """The ranks meet over a switch, whatever has become of their cables."""

    def cluster(self, size: int, *cables: object) -> None:
        self.lab = self.hosts(*cables)
        self.order: Sequence[int] = range(size)
        switch = f"{self.lab.name}-99"
        subprocess.run(["ip", "netns", "add", switch], check=True)
        self.ip(99, "link add switch up type bridge")
        for host in range(size):
            self.ip(host, f"link add eth0 index 40 up type veth peer name port{host} index {50 + host} netns {switch}",
                    f"address add 192.0.2.1{host}/24 dev eth0")
            self.ip(99, f"link set port{host} up master switch")

    def ip(self, host: int, *commands: str) -> None:
        subprocess.run(["ip", "-n", f"{self.lab.name}-{host}", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def report(self, *arguments: object, env: Sequence[Mapping[str, str]] = ()) -> Any:
        place = {"USBRDMA_SIZE": str(len(self.order)), "USBRDMA_COORDINATOR": "192.0.2.10:7471"}
        ranks = [
            self.start("topo", "--json", *arguments, prefix=self.lab.on(host), env={**place, "USBRDMA_RANK": str(rank), **(env[rank] if env else {})})
            for rank, host in enumerate(self.order)
        ]
        results = [rank.wait() for rank in ranks]
        self.assertTrue(results[0].stdout, results)
        report = json.loads(results[0].stdout)
        self.assertEqual({each.returncode for each in results}, {int(bool(report["faults"]))}, results)
        self.fixes = [each["fix"] for each in report["faults"]]
        self.assertNotIn("", self.fixes)
        return report

    def faults(self, *arguments: object, env: Sequence[Mapping[str, str]] = ()) -> list[str]:
        return [f"{each['kind']}: {each['message']}" for each in self.report(*QUICK, *arguments, env=env)["faults"]]

    def file(self, content: object) -> Path:
        path = self.folder() / "hosts.json"
        path.write_text(json.dumps(content))
        return path

    def test_a_cable_that_is_slow_one_way_is_named_in_that_direction(self) -> None:
        self.cluster(2, "up", "open")
        for slow in 0, 1:
            for host in 0, 1:
                rate = "20mbit" if host == slow else "400mbit"
                self.lab("exec", host, "tc", *f"qdisc replace dev cable0 root tbf rate {rate} burst 32kb latency 5ms".split())
            report = self.report("--seconds", 0.1, env=[{"USBRDMA_LANES": "tcp:cable0"}] * 2)
            (fault,), (lane,) = report["faults"], report["lanes"]
            self.assertRegex(fault["message"], f"^cable0 of rank {slow} to cable0 of rank {1 - slow} .* in the other direction")
            self.assertEqual(lane["reverse_bytes_per_second"] < lane["bytes_per_second"], slow == 1)

    def test_the_lan_does_not_complete_a_ring(self) -> None:
        self.cluster(3, "chain", 3)
        expected = ["missing: nothing joins rank 0 and rank 2 but the LAN, on eth0 of rank 0"]
        self.assertEqual(self.faults("--expect", "ring"), expected)
        self.assertEqual(self.faults("--expect", "mesh"), expected)
        self.assertEqual(self.faults("--expect", "chain"), [])

    def test_a_switch_alone_is_a_mesh_and_carries_a_tcp_ring_but_is_no_ring_of_cables(self) -> None:
        self.cluster(3, "hosts", 3)
        tcp_ring = self.file({"backend": "ring", "hosts": [{"ssh": name} for name in "abc"]})
        self.assertEqual(self.faults("--expect", "mesh"), [])
        self.assertEqual(self.faults("--hostfile", tcp_ring), [])
        self.assertEqual(len(self.faults("--expect", "ring")), 3)

    def test_between_two_machines_the_lan_is_what_has_both_default_routes(self) -> None:
        self.cluster(2, "hosts", 2)
        self.ip(0, "route add default via 192.0.2.11")
        self.assertEqual(self.faults("--expect", "chain"), [])
        self.ip(1, "route add default via 192.0.2.1")
        self.assertEqual(self.faults("--expect", "chain"), ["missing: nothing joins rank 0 and rank 1 but the LAN, on eth0 of rank 0"])

    def test_hosts_out_of_order_are_given_the_right_one(self) -> None:
        self.cluster(4, "ring", 4)
        self.order = [0, 2, 1, 3]
        matrix = [[None, None, "cable0", "cable3"], [None, None, "cable1", "cable2"],
                  ["cable0", "cable1", None, None], ["cable3", "cable2", None, None]]
        expected = [
            "missing: nothing joins rank 0 and rank 1 but the LAN, on eth0 of rank 0",
            "missing: nothing joins rank 2 and rank 3 but the LAN, on eth0 of rank 2",
            "order: the cables join the ranks in the order 0, 2, 1, 3",
        ]
        self.assertEqual(self.faults("--hostfile", self.file({**hostfile(matrix), "backend": "jaccl-ring"})), expected)
        self.assertEqual(self.fixes[-1], "list the hosts as box-0, box-2, box-1, box-3")
        self.assertEqual(self.faults(env=[{"JACCL_IBV_DEVICES": str(self.file(matrix)), "JACCL_RING": "1"}] * 4), expected)

    def test_a_cable_that_is_down_or_silent_is_found_without_a_plan(self) -> None:
        self.cluster(2, "up", "open", "open")
        for host in 0, 1:
            self.ip(host, "link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
        self.lab("pull", 0)
        self.lab("mute", 1)
        self.assertEqual(self.faults(), [
            "down: cable0 of rank 0 is down: it is switched off",
            "down: cable0 of rank 1 is down: it has no carrier",
            "down: cable1 of rank 0 and cable1 of rank 1 share 10.88.1.0/30, but nothing crosses between them",
        ])
        self.assertEqual(self.faults(env=[{"USBRDMA_LANES": "tcp:eth0"}] * 2), [])

    def test_an_mtu_that_differs_is_named_once(self) -> None:
        self.cluster(3, "chain", 3)
        self.lab("mtu", 1, 2, 4000)
        self.ip(1, "link set eth0 mtu 1400")
        self.assertEqual(self.faults(), [
            "mtu: eth0 of rank 1 has MTU 1400, but eth0 of rank 0 has 1500",
            "mtu: cable1 of rank 2 has MTU 4000, but cable1 of rank 1 has 9000",
        ])
        self.assertRegex(self.fixes[1], "^on rank 2, sudo .*cable1.*mtu 9000")

    def test_lanes_that_match_nothing_are_a_fault_and_not_a_failure_to_join(self) -> None:
        self.cluster(3, "chain", 3)
        self.assertEqual(
            self.faults(env=[{"USBRDMA_LANES": "tcp:cable0,tcp:eth0"}, {}, {"USBRDMA_LANES": "tcp:cable0"}]),
            ["lanes: USBRDMA_LANES of rank 2 has 'tcp:cable0', which matches nothing"],
        )
        self.assertIn("tcp:cable1, tcp:eth0", self.fixes[0])
        self.assertEqual(
            self.faults(env=[{"USBRDMA_LANES": "verbs, tcp:eth0, tcp:cable0, tcp:cabel1"}] * 3),
            ["lanes: USBRDMA_LANES of rank 0 has 'tcp:cabel1', which matches nothing"],
        )
