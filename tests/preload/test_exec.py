import hashlib
import json
import random
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

from cabled import CabledTest
from tool import PATIENCE, TOOL, Finished, Running, ToolTest

HERE = Path(__file__).parent
EXEC = ("exec", "--ports", "8000,8005-8009")
# Both ends of a connection in one process, for the lines that follow it.
CONNECTED = """
import os, socket, subprocess, sys
listener = socket.create_server(("127.0.0.1", 8000))
client = socket.create_connection(("127.0.0.1", 8000))
server = listener.accept()[0]
"""
ECHO_ONCE = """
import socket, sys
listener = socket.create_server((sys.argv[1], 8000))
print("listening", flush=True)
caller = listener.accept()[0]
caller.sendall(caller.recv(100))
"""
ASK = """
import socket
with socket.create_connection(("127.0.0.1", 8000)) as server:
    server.sendall(b"hello")
    print(server.recv(100).decode())
"""


def build_blocking_copy(folder: Path, *options: str) -> Path:
    program = folder / "blocking_copy"
    subprocess.check_call(["cc", "-O2", "-D_FORTIFY_SOURCE=2", "-Wall", "-Wextra", "-Werror", *options,
                           HERE / "blocking_copy.c", "-o", program])
    return program


class OnLoopback(ToolTest):
    def python(self, code: str, *arguments: str, key: Path | None = None) -> Running:
        env = {"USBRDMA_KEY_FILE": str(key)} if key else {}
        return self.start(*EXEC, "--", sys.executable, "-c", code, *arguments, env=env)

    def new_key(self) -> Path:
        key = self.folder() / "key"
        self.succeeds("keygen", key)
        return key

    def check_ended_well(self, done: Finished, output: str) -> None:
        self.assertEqual((done.returncode, done.stdout), (0, output), done.stderr)

    def test_the_command_gets_its_words_and_gives_its_status(self) -> None:
        words = ["[a,b]", "--ports", "$(x) 'y'", "", "--"]
        done = self.start("exec", "--", "sh", "-c", 'printf "%s|" $GGML_RPC_NO_RDMA "$@"; exit 7', "sh", *words).wait()
        self.assertEqual((done.returncode, done.stdout, done.stderr), (7, "|".join(["1", *words, ""]), ""))

    def test_mistakes_are_named(self) -> None:
        for ports in ("", "0", "65536", "9-8", "80,,81", "80-", "http", "80 81"):
            self.fails(2, "is not a port", "exec", "--ports", ports, "--", "true")
        self.succeeds("exec", "--ports", " 80, 90 - 99", "--", "true")
        self.fails(2, "command is required", "exec")
        self.fails(1, "no program 'no-such-thing'", "exec", "--", "no-such-thing")
        self.fails(1, "USBRDMA_KEY_FILE", "exec", "--", "true", env={"USBRDMA_KEY_FILE": "/no/key"})

    def test_a_static_program_is_refused(self) -> None:
        self.fails(1, "statically linked", "exec", "--", build_blocking_copy(self.folder(), "-static"))

    def test_listening_beyond_loopback_needs_a_key(self) -> None:
        done = self.python(ECHO_ONCE, "0.0.0.0").wait()
        self.assertIn("refusing to listen on 0.0.0.0:8000 without a key", done.stderr)
        self.assertIn("PermissionError", done.stderr)

    def test_a_key_admits_only_those_who_hold_it(self) -> None:
        key = self.new_key()
        server = self.python(ECHO_ONCE, "0.0.0.0", key=key)
        server.expect("^listening")
        with self.assertRaises(ConnectionResetError):
            self.enterContext(socket.create_connection(("127.0.0.1", 8000), PATIENCE)).recv(1)
        for wrong in (None, self.new_key()):
            self.assertRegex(self.python(ASK, key=wrong).wait().stderr, r"(?s)usbrdma exec: .*key.*ConnectionRefused")
        self.check_ended_well(self.python(ASK, key=key).wait(), "hello\n")
        self.assertIn("a key is set, and it is not under `usbrdma exec`", server.wait().stderr)

    def test_a_plain_server_gets_plain_tcp_and_that_is_said_once(self) -> None:
        listener = self.enterContext(socket.create_server(("127.0.0.1", 8000)))
        listener.settimeout(PATIENCE)
        # Something else has the second port, and says nothing.
        bystander = self.enterContext(socket.create_server(("127.0.0.1", 18000)))
        client = self.python(ASK + ASK)
        for _ in range(2):
            with listener.accept()[0] as caller:
                self.assertEqual(caller.recv(100), b"hello")
                caller.sendall(b"plain")
        done = client.wait()
        self.check_ended_well(done, "plain\nplain\n")
        self.assertEqual(done.stderr.count("using plain TCP to 127.0.0.1:8000"), 1)
        self.assertEqual(self.enterContext(bystander.accept()[0]).recv(100), b"")

    def test_what_was_sent_arrives_though_the_sender_exits_before_it_is_read(self) -> None:
        server = self.python("""
import signal, socket
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
signal.sigwait([signal.SIGUSR1])
for _ in range(7):
    caller, total = listener.accept()[0], 0
    try:
        while data := caller.recv(1 << 20):
            total += len(data)
        print(total)
    except ConnectionResetError:
        print(total, "and a reset")
""")
        server.expect("^listening")
        for ending in ("", "os._exit(0)", "server.close(); libc.execlp(b'true', b'true', None)",
                       "os.execvp('true', ['true'])",
                       "libc.execle(b'/bin/sh', b'sh', b'-c', b'exit $((X - 7))', None, texts(b'X=7'))",
                       "libc.execveat(-1, b'/bin/true', texts(b'true'), texts(), 0)",
                       "libc.fputs(b'x' * 9, ctypes.c_void_p(libc.fdopen(server.detach(), b'w')))"):
            self.check_ended_well(self.python(f"""
import ctypes, os, socket
libc = ctypes.CDLL(None)
libc.fdopen.restype = ctypes.c_void_p
texts = ctypes.c_char_p * 2
server = socket.create_connection(("127.0.0.1", 8000))
for _ in range(400):
    server.sendall(bytes(10_000))
{ending}""").wait(), "")
        server.process.send_signal(signal.SIGUSR1)
        self.check_ended_well(server.wait(),
                              "listening\n" + "4000000\n" * 3 + "4000000 and a reset\n" * 3 + "4000009\n")

    def test_a_peer_that_is_killed_resets_its_connections(self) -> None:
        server = self.python(ECHO_ONCE + "caller.recv(1)", "127.0.0.1")
        server.expect("^listening")
        client = self.python(ASK + "    print('waiting', flush=True); server.recv(1)")
        client.expect("^waiting")
        server.stop()
        self.assertIn("ConnectionResetError", client.wait().stderr)

    def test_a_connection_cannot_leave_its_process_and_is_none_the_worse(self) -> None:
        child = "import os, sys; os.write(int(sys.argv[1]), b'wrong')"
        for passing in (
            "if os.fork() == 0: client.send(b'wrong')\nos.wait()",
            "if os.fork() == 0: listener.accept()\nos.wait()",
            f"subprocess.run([sys.executable, '-c', {child!r}, str(client.fileno())], pass_fds=[client.fileno()])",
            "shared = socket.socket(); shared.bind(('127.0.0.1', 8005)); copy = shared.dup(); shared.listen()\n"
            "try: copy.accept()\nexcept OSError: pass",
            "subprocess.run(['echo', 'wrong'], stdout=client)",
            "try: socket.send_fds(socket.socketpair()[0], [b'x'], [client.fileno()])\nexcept OSError: pass",
        ):
            done = self.python(f"{CONNECTED}{passing}\nclient.send(b'right')\nprint(server.recv(100))").wait()
            self.check_ended_well(done, "b'right'\n")
            self.assertIn("usbrdma exec: a carried socket cannot be", done.stderr, passing)

    def test_a_connection_that_is_left_to_a_child_is_reset_and_one_that_the_parent_uses_ends_well(self) -> None:
        fork = "if os.fork() == 0: os._exit(0)\nos.wait()\n"
        for steps, seen in (
            (fork, "reset\n"),
            (fork + "server.send(b'x')", "b'x'\n"),
            (fork + "client.send(b'x'); server.recv(1)", "b''\n"),
            (fork + "server.shutdown(socket.SHUT_WR)", "b''\n"),
            ("client = socket.create_connection(('127.0.0.1', 8000))\n" + fork + "server = listener.accept()[0]", "b''\n"),
        ):
            with self.subTest(steps):
                self.check_ended_well(self.python(f"""{CONNECTED}{steps}
server.close()
try:
    print(client.makefile("rb").read())
except ConnectionResetError:
    print("reset")
""").wait(), seen)

    def test_a_child_makes_connections_of_its_own_and_keeps_no_port_of_ours(self) -> None:
        self.check_ended_well(self.python(CONNECTED + """
if os.fork() == 0:
    listener.close()
    with socket.create_connection(("127.0.0.1", 8000)) as own:
        own.send(b"child")
        own.recv(1)
    sys.exit()
caller = listener.accept()[0]
print(caller.recv(100))
listener.close()
socket.create_server(("127.0.0.1", 8000)).close()
caller.close()
print(os.wait()[1])
""").wait(), "b'child'\n0\n")

    def test_a_wait_needs_no_free_descriptor(self) -> None:
        self.check_ended_well(self.python(CONNECTED + """
import resource, select, threading
threading.Timer(0.1, client.send, [b"late"]).start()
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
print(len(select.select([server, listener], [], [])[0]), server.recv(100))
""").wait(), "1 b'late'\n")

    def test_select_reads_no_further_than_its_set_when_given_the_descriptor_limit(self) -> None:
        self.check_ended_well(self.python(CONNECTED + """
import ctypes, resource
client.send(b"x")
def count_ready():
    set_and_what_follows = (1 << server.fileno()).to_bytes(128, "little") + b"\\xff" * 3968
    return ctypes.CDLL(None).select(32768, ctypes.create_string_buffer(set_and_what_follows), None, None, None)
print(count_ready())
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))  # Now /proc cannot be read.
print(count_ready())
""").wait(), "1\n1\n")

    def test_select_sees_descriptors_above_1024_when_there_is_none_left_to_read_proc(self) -> None:
        self.check_ended_well(self.python(CONNECTED + """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
client.send(b"x")
server.recv(1, socket.MSG_PEEK)
idle = os.dup2(client.fileno(), 1500)
ready = [os.dup2(server.fileno(), 1501), os.dup2(os.eventfd(1), 1502)]
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
bits = ctypes.create_string_buffer(sum(1 << each for each in [idle, *ready]).to_bytes(256, "little"))
print(ctypes.CDLL(None).select(2048, bits, None, None, (ctypes.c_long * 2)()))
print([each for each in range(2048) if int.from_bytes(bits, "little") >> each & 1])
""").wait(), "2\n[1501, 1502]\n")

    def test_exit_shows_other_threads_no_error_and_waits_for_no_idle_peer(self) -> None:
        server = self.python(ECHO_ONCE + "listener.accept()", "127.0.0.1")
        server.expect("^listening")
        client = self.python(ASK + """    still_open = server.dup()
import ctypes, signal, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
threading.Thread(target=socket.create_server(("127.0.0.1", 8005)).accept).start()
print("ready", flush=True)
signal.sigwait([signal.SIGUSR1])
ctypes.CDLL(None).exit(0)
""")
        client.expect("^ready")
        server.process.send_signal(signal.SIGSTOP)
        client.process.send_signal(signal.SIGUSR1)
        done = client.wait()
        self.check_ended_well(done, "hello\nready\n")
        self.assertNotIn("Error", done.stderr)

    def test_io_uring_is_refused_with_a_message(self) -> None:
        # The tool's own `bench` is such a program, and turns to epoll.
        done = self.start("exec", "--", TOOL, "bench", "127.0.0.1:1", env={"USBRDMA_BACKEND": "io_uring"}).wait()
        self.assertIn("connections on io_uring cannot be carried", done.stderr)
        self.assertIn("Function not implemented", done.stderr)


class OverCables(CabledTest):
    """The cable that was dialled is pulled and plugged in again."""

    def carried(self, host: int, *command: object) -> Running:
        return self.launch(host, TOOL, *EXEC, "--no-key", "--", *command)

    def serve(self, *command: object) -> Running:
        server = self.carried(1, *command)
        self.wait_for_listener(8000)
        return server

    def test_iperf3(self) -> None:
        server = self.serve("iperf3", "--server", "--one-off", "--port", 8000, "--json")
        client = self.carried(0, "iperf3", "--client", "10.88.0.2", "--port", 8000, "--time", 3600, "--interval", 0)
        self.pull_and_replug(0)
        client.process.terminate()
        # It says that through its control connection, so that has survived too.
        report = json.loads(server.wait().stdout)
        self.assertEqual(report["error"], "the client has terminated")
        self.assertEqual(report["start"]["connected"][0]["remote_host"], "10.88.0.1")
        self.assertGreater(report["end"]["sum_received"]["bytes"], 7_000_000)

    def test_curl(self) -> None:
        folder, content = self.folder(), random.Random(1).randbytes(40_000_000)
        (folder / "model").write_bytes(content)
        self.serve(sys.executable, "-m", "http.server", "--directory", folder, 8000)
        curl = self.carried(0, "curl", "--silent", "--show-error", "--fail", "--noproxy", "*", "http://10.88.0.2:8000/model")
        assert curl.process.stdout is not None
        # The test reads at its own pace, so the download cannot end before the cable is back.
        digest = hashlib.sha256(curl.process.stdout.read(5_000_000))
        self.bed("pull", 0)
        digest.update(curl.process.stdout.read(15_000_000))
        self.bed("plug", 0)
        digest.update(curl.process.stdout.read())
        self.assertEqual(curl.wait().returncode, 0)
        self.assertEqual(digest.hexdigest(), hashlib.sha256(content).hexdigest())
        self.assertGreater(min(self.bed.bytes_sent(1)), 1_000_000)

    def test_an_asyncio_server_also_takes_new_connections_while_the_cable_is_out(self) -> None:
        program, stop = (sys.executable, HERE / "asyncio_echo.py"), self.folder() / "stop"
        server = self.serve(*program, "serve")
        client = self.carried(0, *program, "call", "10.88.0.2", stop)

        def ask() -> None:
            stop.with_suffix(".ask").touch()
            client.expect("^answered")

        self.pull_and_replug(0, ask)
        stop.touch()
        self.assertEqual(client.wait().stdout, "answered\nsame\n")
        self.assertEqual(server.stop().stdout, "caller 10.88.0.1\n" * 2)

    def test_a_blocking_c_program(self) -> None:
        folder = self.folder()
        program, stop, sent = build_blocking_copy(folder), folder / "stop", folder / "sent"
        receiver = self.serve("sh", "-c", f"{shlex.quote(str(program))} receive 0.0.0.0 8000 | sha256sum")
        source = 'until [ -e "$1" ]; do head -c 999999 /dev/urandom; done | tee "$2" | "$0" send 10.88.0.2 8000'
        sender = self.carried(0, "sh", "-c", source, program, stop, sent)
        self.pull_and_replug(0)
        stop.touch()
        self.assertEqual(sender.wait().returncode, 0)
        self.assertEqual(receiver.wait().stdout.split()[0], hashlib.sha256(sent.read_bytes()).hexdigest())
