import json
from pathlib import Path
from typing import Any

from tool import Finished, Hosts, ToolTest

TRIANGLE = [[None, "cable0", "cable2"], ["cable0", None, "cable1"], ["cable2", "cable1", None]]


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
        found = self.faults(hosts, 3, "--devices", self.file(swapped), "--min-rate", "1mbit", "--seconds", 0.02)
        self.assertEqual(found, [
            "crossed: cable2 of rank 0 should reach cable0 of rank 1, but cable2 of rank 0 reaches cable2 of rank 2",
            "crossed: cable0 of rank 0 should reach cable2 of rank 2, but cable0 of rank 0 reaches cable0 of rank 1",
        ])

    def test_a_missing_cable_is_found_against_a_file_or_a_shape_and_drawn(self) -> None:
        hosts = self.hosts("chain", 3)
        quick = ("--min-rate", "1mbit", "--seconds", 0.02)
        self.assertEqual(
            self.faults(hosts, 3, "--hostfile", self.file(hostfile(TRIANGLE)), *quick),
            ["missing: cable2 of rank 0 should reach cable2 of rank 2, but nothing crosses there"],
        )
        drawing = self.survey(hosts, 3, 1, "--dot", "--expect", "ring", *quick).stdout
        self.assertRegex(drawing, r'(?s)^graph cluster \{.*1 -- 2 \[taillabel="cable1".*0 -- 2 \[label="missing".*\}\n$')
        self.assertIn("no faults", self.survey(hosts, 3, 0, "--expect", "chain", *quick).stdout)
        self.assertIn("describes 1 ranks, but the group has 3", self.survey(hosts, 3, 1, "--devices", self.file([[None]]), *quick).stderr)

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
