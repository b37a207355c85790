import concurrent.futures
import hashlib
import json
import random
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable

from cabled import CabledTest, wait_until
from tool import PATIENCE, Running, ToolTest

TCP = {"USBRDMA_LANES": "tcp"}
# Prints the fewest bytes that this host's cables received while it waited for an answer.
BYTES_DURING_AN_ANSWER = """
import socket
def received():
    return sum(int(line.split()[1]) for line in open("/proc/net/dev") if "cable" in line)
def ask():
    with socket.create_connection(("127.0.0.1", 9000)) as connection:
        before = received()
        connection.sendall(b"GET /answer HTTP/1.0\\r\\n\\r\\n")
        assert len(connection.makefile("rb").read()) > 100_000
        return received() - before
print(min(ask() for _ in range(9)))
"""


def read_to_end(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def reset(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def flood(connection: socket.socket) -> int:
    """Sends zeros until nothing more is taken for a while, and returns how many."""
    sent = 0
    connection.settimeout(0.5)
    try:
        while sent < 1 << 28:
            sent += connection.send(bytes(1 << 16))
    except TimeoutError:
        connection.settimeout(PATIENCE)
        return sent
    raise AssertionError("there is no back-pressure")


class OnLoopback(ToolTest):
    """The test plays both the client and the service."""

    def setUp(self) -> None:
        self.service = self.enterContext(socket.socket())
        self.service.bind(("127.0.0.1", 0))
        self.service.settimeout(PATIENCE)
        self.worker, self.via = self.serve("127.0.0.1:0")
        self.head = self.start("tunnel", "--listen", "127.0.0.1:0", "--via", self.via, env=TCP)
        self.port = int(self.head.expect(r"^listening on .*:(\d+)")[1])
        self.head.expect("^connected to")

    def serve(self, address: str) -> tuple[Running, str]:
        target = f"127.0.0.1:{self.service.getsockname()[1]}"
        worker = self.start("tunnel", "--serve", address, "--to", target, env=TCP)
        return worker, worker.expect(r"^serving \S+ on (.*)")[1]

    def dial(self) -> socket.socket:
        return self.enterContext(socket.create_connection(("127.0.0.1", self.port), PATIENCE))

    def pair(self) -> tuple[socket.socket, socket.socket]:
        """A client, and the service's end of its connection."""
        self.service.listen()
        client = self.dial()
        server = self.enterContext(self.service.accept()[0])
        server.settimeout(PATIENCE)
        return client, server

    def check_works(self, client: socket.socket, server: socket.socket) -> None:
        for speaker, hearer in ((server, client), (client, server)):
            speaker.sendall(b"!")
            self.assertEqual(hearer.recv(1), b"!")

    def check_client_is_reset(self) -> None:
        with self.assertRaises(ConnectionResetError):
            self.dial().recv(1)

    def test_many_connections_each_keep_their_bytes_in_order(self) -> None:
        seed = random.getrandbits(32)
        print(f"seed {seed}")

        def speak(connection: socket.socket, number: int) -> bytes:
            dice = random.Random(seed + number)
            pieces = [dice.randbytes(dice.choice((1, 900, 32768, 32769, 300_000))) for _ in range(12)]
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(dice.choice((0, 0.002)))
            connection.shutdown(socket.SHUT_WR)
            return hashlib.sha256(b"".join(pieces)).digest()

        def hear(connection: socket.socket) -> bytes:
            return hashlib.sha256(read_to_end(connection)).digest()

        ends = [end for _ in range(24) for end in self.pair()]
        with concurrent.futures.ThreadPoolExecutor(2 * len(ends)) as threads:
            said = threads.map(speak, ends, range(len(ends)))
            heard = threads.map(hear, [ends[i ^ 1] for i in range(len(ends))])
            self.assertEqual(list(said), list(heard))

    def test_the_service_is_dialled_once_for_each_client_and_not_before(self) -> None:
        self.service.listen(1)
        for number in range(50):
            with self.dial() as client, self.service.accept()[0] as server:
                client.sendall(bytes([number]))
                client.close()
                self.assertEqual(read_to_end(server), bytes([number]))
        self.service.setblocking(False)
        self.assertRaises(BlockingIOError, self.service.accept)

    def test_a_half_close_leaves_the_other_direction_open(self) -> None:
        for step in (1, -1):
            first, second = self.pair()[::step]
            first.sendall(b"question")
            first.shutdown(socket.SHUT_WR)
            self.assertEqual(read_to_end(second), b"question")
            second.sendall(b"answer")
            second.close()
            self.assertEqual(read_to_end(first), b"answer")

    def test_a_reset_is_passed_on_whatever_the_connection_is_doing(self) -> None:
        states: dict[str, Callable[[socket.socket], object]] = {
            "idle": lambda end: None,
            "half closed": lambda end: end.shutdown(socket.SHUT_WR),
            "held back": flood,
        }
        for name, prepare in states.items():
            for step in (1, -1):
                with self.subTest(state=name, step=step):
                    first, second = self.pair()[::step]
                    self.check_works(first, second)
                    prepare(first)
                    reset(first)
                    wait_until(lambda: second.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def test_connections_that_nobody_reads_hold_up_no_other(self) -> None:
        stalled = [self.pair() for _ in range(2)]
        sent = [flood(client) for client, _ in stalled]
        client, server = self.pair()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            heard = threads.submit(read_to_end, server)
            client.sendall(b"x" * 20_000_000)
            client.close()
            self.assertEqual(len(heard.result()), 20_000_000)
        for count, (client, server) in zip(sent, stalled, strict=True):
            client.close()
            self.assertEqual(len(read_to_end(server)), count)

    def test_a_target_that_refuses_resets_that_client_alone(self) -> None:
        earlier = self.pair()
        self.service.close()
        self.check_client_is_reset()
        self.check_works(*earlier)
        self.assertIn("cannot connect to its --to address", self.head.stop().stderr)
        self.assertIn("Connection refused", self.worker.stop().stderr)

    def test_the_tunnel_comes_back_after_the_serving_end_restarts(self) -> None:
        ends = self.pair()
        self.check_works(*ends)
        self.worker.stop()
        for end in ends:
            self.assertRaises(ConnectionResetError, end.recv, 1)
        self.check_client_is_reset()
        self.serve(self.via)
        self.head.expect(r"^connected to.*\n^connected to")
        self.check_works(*self.pair())

    def test_the_serving_end_outlives_a_listening_end(self) -> None:
        ends = self.pair()
        self.check_works(*ends)
        self.head.stop()
        for end in ends:
            self.assertRaises(ConnectionResetError, end.recv, 1)
        self.start("tunnel", "--listen", f"127.0.0.1:{self.port}", "--via", self.via).expect("^connected")
        self.check_works(*self.pair())


class CommandLine(ToolTest):
    def test_mistakes_are_named(self) -> None:
        self.fails(2, "give --serve with --to", "tunnel")
        self.fails(2, "--serve requires --to", "tunnel", "--serve", "127.0.0.1:0")
        self.fails(2, "--listen requires --via", "tunnel", "--listen", "127.0.0.1:0")
        for target in ("50052", "localhost", "localhost:0", "localhost:70000", "http://localhost:80"):
            self.fails(2, "is not HOST:PORT", "tunnel", "--serve", "127.0.0.1:0", "--to", target)
        self.fails(2, "--via: 'box' is not", "tunnel", "--listen", "127.0.0.1:0", "--via", "box")
        self.fails(2, "--listen: '50052' is not", "tunnel", "--listen", "50052", "--via", "box:1")
        self.fails(1, "needs brackets", "tunnel", "--listen", "127.0.0.1:0", "--via", "::1:7490")

    def test_listening_beyond_loopback_needs_a_key(self) -> None:
        alone = self.hosts("hosts", 1).on(0)
        for role, far in (("--serve", "--to"), ("--listen", "--via")):
            command = ("tunnel", role, "0.0.0.0:0", far, "127.0.0.1:9")
            self.fails(1, "without a key", *command, prefix=alone)
            self.start(*command, "--no-key", prefix=alone).expect(" on 0.0.0.0:")

    def test_both_ends_must_hold_the_same_key(self) -> None:
        ours, other = ({"USBRDMA_KEY_FILE": str(self.folder() / "key")} for _ in range(2))
        for key in (ours, other):
            self.succeeds("keygen", key["USBRDMA_KEY_FILE"])
        alone = self.hosts("hosts", 1).on(0)
        self.start("tunnel", "--serve", "0.0.0.0:7490", "--to", "127.0.0.1:9", env=ours,
                   prefix=alone).expect("^serving")
        command = ("tunnel", "--listen", "127.0.0.1:0", "--via", "127.0.0.1:7490")
        self.fails(1, "key", *command, env=other, prefix=alone)
        self.fails(1, "key", *command, prefix=alone)
        self.start(*command, env=ours, prefix=alone).expect("^connected")


class OverCables(CabledTest):
    """Other people's programs, while the cable that was dialled is pulled and plugged in again."""

    def setUp(self) -> None:
        super().setUp()
        self.start("tunnel", "--serve", "0.0.0.0:7490", "--to", "127.0.0.1:8000", "--no-key",
                   prefix=self.bed.on(1)).expect("^serving")
        self.head = self.start("tunnel", "--listen", "127.0.0.1:9000", "--via", "10.88.0.2:7490",
                               prefix=self.bed.on(0))
        self.head.expect("^connected")

    def serve_files(self, **sizes: int) -> None:
        folder = self.folder()
        for name, size in sizes.items():
            with (folder / name).open("wb") as file:
                file.truncate(size)
        self.launch(1, sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory",
                    folder, 8000).expect("^Serving")

    def fetch(self, name: str) -> Running:
        return self.launch(0, "curl", "--silent", "--fail", "--noproxy", "*", "--output", "/dev/null",
                           "--write-out", "%{size_download}", f"http://127.0.0.1:9000/{name}")

    def test_an_answer_overtakes_the_window_of_a_download(self) -> None:
        self.serve_files(model=1 << 32, answer=100_000)
        self.fetch("model")
        self.wait_for_traffic(1, 0, 1, 2)
        overtaken = self.launch(0, sys.executable, "-c", BYTES_DURING_AN_ANSWER).wait()
        self.assertLess(int(overtaken.stdout), 2_000_000, overtaken.stderr)

    def test_a_connection_outlasts_eleven_silent_seconds_with_a_warning(self) -> None:
        self.serve_files(model=30_000_000)
        download = self.fetch("model")
        self.wait_for_traffic(1, 0, 1, 2)
        for change in ("mute", "plug"):
            time.sleep(11 if change == "plug" else 0)
            for cable in range(3):
                self.bed(change, cable)
        self.assertEqual(download.wait().stdout, "30000000")
        self.assertRegex(self.head.stop().stderr, "nothing has been heard from .* for 5 s")

    def test_iperf3_keeps_its_connections(self) -> None:
        server = self.launch(1, "iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--port", 8000,
                             "--json")
        self.wait_for_listener(8000)
        client = self.launch(0, "iperf3", "--client", "127.0.0.1", "--port", 9000, "--time", 3600,
                             "--interval", 0)
        self.pull_and_replug(0)
        client.process.terminate()
        # It says that through its control connection, so that has survived too.
        report = json.loads(server.wait().stdout)
        self.assertEqual(report["error"], "the client has terminated")
        self.assertGreater(report["end"]["sum_received"]["bytes"], 7_000_000)

    def test_an_http_download_arrives_whole(self) -> None:
        folder = self.folder()
        content = random.Random(1).randbytes(60_000_000)
        (folder / "model").write_bytes(content)
        self.launch(1, sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory",
                    folder, 8000).expect("^Serving")
        curl = subprocess.Popen(
            [*self.bed.on(0), "curl", "--silent", "--show-error", "--fail", "--noproxy", "*",
             "http://127.0.0.1:9000/model"], stdout=subprocess.PIPE)
        self.enterContext(curl)
        self.addCleanup(curl.kill)
        digest = hashlib.sha256()

        def take(count: int) -> None:
            assert curl.stdout is not None
            digest.update(curl.stdout.read(count))

        # The test reads at its own pace, so the download cannot end before the cable is back.
        take(5_000_000)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            pulling = threads.submit(self.bed, "pull", 0)
            take(5_000_000)
            pulling.result()
        take(25_000_000)
        self.bed("plug", 0)
        take(-1)
        self.assertEqual(curl.wait(), 0)
        self.assertEqual(digest.hexdigest(), hashlib.sha256(content).hexdigest())
        self.assertGreater(min(self.bed.bytes_sent(1)), 1_000_000)
