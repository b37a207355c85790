"""The package's own API."""

import array
import asyncio
import errno
import gc
import pickle
import re
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from support import CLEAN, ROOT, TOOL, Case

import usbrdma
from usbrdma import Access, Code, Reduce

PAIR = """
import os, signal, sys, threading, time, usbrdma
listener = usbrdma.listen("127.0.0.1:0")
near, far = usbrdma.connect(listener.addresses[0]), listener.accept()
"""


class Channels(Case):
    def setUp(self):
        super().setUp()
        with usbrdma.listen("127.0.0.1:0") as listener:
            self.near = usbrdma.connect(listener.addresses[0], usbrdma.Options(id="near"))
            self.far = listener.accept()
        self.addCleanup(self.near.close)

    def fails(self, code, words, call, *arguments):
        with self.assertRaisesRegex(usbrdma.Error, words) as caught:
            call(*arguments)
        self.assertEqual(pickle.loads(pickle.dumps(caught.exception)).code, code)

    def test_buffers_arrays_and_tensors_arrive_as_each_other(self):
        values = np.arange(100_000, dtype=np.float32)
        for sent in (values, values.tobytes(), array.array("f", values), torch.from_numpy(values).reshape(100, -1)):
            for into in (np.zeros_like(values), torch.zeros(100_000), bytearray(400_000)):
                receive = self.far.recv.start(into, tag=2**64 - 1)
                self.near.send(sent, 2**64 - 1)
                self.assertEqual(receive.result(), (400_000, 2**64 - 1, -1))
                self.assertEqual(bytes(into.numpy() if torch.is_tensor(into) else into), values.tobytes())
        self.assertEqual(self.far.peer_id, "near")
        self.assertIn("up", [lane.state for lane in self.near.lanes])

    def test_the_default_key_applies(self):
        self.finish(self.start(TOOL, "keygen", XDG_CONFIG_HOME=self.folder))
        named = 'usbrdma.Options(key_file=os.environ["XDG_CONFIG_HOME"] + "/usbrdma/key")'
        self.script(PAIR.replace("addresses[0]", f"addresses[0], {named}"), XDG_CONFIG_HOME=self.folder)

    def test_the_tool_of_the_wheel_runs_a_program_under_exec(self):
        self.assertIn("libusbrdma-preload.so", self.finish(self.start(TOOL, "exec", "--", "cat", "/proc/self/maps"))[0])

    def test_bad_buffers_and_arguments_raise_and_consume_nothing(self):
        self.near.send(np.ones(4, np.int32), tag=0x1F)
        fixed = np.zeros(4, np.int32)
        fixed.flags.writeable = False
        for into in (bytes(16), fixed):
            self.fails(Code.INVALID_ARGUMENT, "read-only", self.far.recv, into, 0x1F)
            self.fails(Code.INVALID_ARGUMENT, "read-only", self.far.expose, into, Access.WRITE)
        for into in (np.zeros(8, np.int32)[::2], torch.zeros(2, 2).t()):
            self.fails(Code.INVALID_ARGUMENT, "not contiguous", self.far.recv, into, 0x1F)
        for wrong in ("text", None, [1], np.array([None]), np.zeros(1, [("a", "O")])):
            self.assertRaises(TypeError, self.near.send, wrong)
        self.assertRaisesRegex(BufferError, "conjugate", self.near.send, torch.ones(1, dtype=torch.cfloat).conj())
        self.assertRaisesRegex(ValueError, "a tag", self.near.send, b"", -1)
        self.assertRaisesRegex(ValueError, "timeout", usbrdma.connect, "127.0.0.1:1", usbrdma.Options(peer_timeout=-1))
        self.assertEqual(self.far.probe(0x10, 0xF0), (16, 0x1F, -1))
        self.fails(Code.TYPE_MISMATCH, "int32", self.far.recv, np.zeros(4, np.float32), 0x1F)
        self.fails(Code.CONNECTION_REFUSED, "127.0.0.1:1", usbrdma.connect, "127.0.0.1:1")

    def test_writes_and_reads_reach_exposed_memory_until_it_is_revoked(self):
        memory, copy = np.zeros(8, np.int16), np.ones(8, np.int16)
        grant = self.far.expose(memory, Access.READ | Access.WRITE)
        self.far.send_remote(grant.remote)
        remote = self.near.recv_remote()
        self.near.write(np.array([5, 6], np.int16), remote.slice(4, 4))
        self.near.read(copy, remote)
        self.assertEqual([memory.tolist(), copy.tolist()], [[0, 0, 5, 6, 0, 0, 0, 0]] * 2)
        self.fails(Code.OUT_OF_RANGE, "only 16", self.near.write, bytes(17), remote)
        grant.revoke()
        self.fails(Code.ACCESS_DENIED, "", self.near.read, copy, remote)
        fixed = self.far.expose(b"fixed", Access.READ)
        self.fails(Code.ACCESS_DENIED, "", self.near.write, b"x", fixed.remote)

    def test_a_buffer_lives_and_stays_in_place_until_its_operation_ends(self):
        sent, into = np.arange(100_000), bytearray(800_000)
        watch = weakref.ref(sent)
        send = self.near.send.start(sent)
        del sent
        gc.collect()
        self.assertIsNotNone(watch())
        self.assertFalse(send.wait(0.01))
        other = self.far.recv.start(into, tag=1)
        self.assertRaises(BufferError, into.clear)
        del other
        self.far.recv(into)
        send.result()
        self.assertIsNone(watch())
        self.assertEqual(into, np.arange(100_000).tobytes())
        into.clear()

    def test_threads_block_without_the_gil(self):
        def echo(tag):
            word = bytearray(1)
            for number in range(100):
                self.near.send(bytes([number]), tag)
                self.near.recv(word, tag)
                self.assertEqual(word[0], number)

        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(echo, tag) for tag in range(4)]
            for _ in range(400):
                word = bytearray(1)
                self.far.send(word, self.far.recv(word, mask=0).tag)
            for call in calls:
                call.result()

    def test_asyncio_awaits_and_a_cancelled_receive_takes_nothing(self):
        async def talk():
            word = bytearray(2)
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(self.far.recv.start(word), 0.02)
            threading.Timer(0.05, self.near.send, [b"hi"]).start()
            async with self.far:
                await self.far.recv.start(word)
            return word

        self.assertEqual(asyncio.run(talk()), b"hi")
        self.fails(Code.CLOSED, "", self.near.recv, bytearray(1))


class Groups(Case):
    def test_every_collective_on_threads(self):
        def rank_of(rank):
            with usbrdma.join(rank=rank, size=3, coordinator="127.0.0.1:7471") as world:
                own, three = np.array([rank + 1.0]), np.zeros(3)
                world.all_gather(own, three)
                self.assertEqual(three.tolist(), [1, 2, 3])
                world.reduce_scatter(three, own)
                world.reduce(own, Reduce.MAX, root=1)
                self.assertEqual(own[0], [3, 9, 9][rank])
                world.broadcast(own, 1)
                world.all_reduce(own, Reduce.PRODUCT)
                self.assertEqual(own[0], 729)
                words = [bytearray(each) for each in range(3)]
                world.gather(b"x" * rank, words if rank == 0 else None)
                world.scatter(words if rank == 0 else None, word := bytearray(rank))
                world.all_to_all([word] * 3, words)
                self.assertEqual(words, [b"", b"x", b"xx"])
                for wrong, op in [(np.ones(1, "c8"), Reduce.MAX), (np.ones(1, ">f4"), Reduce.SUM), (own, Reduce.BIT_OR)]:
                    self.assertRaises(usbrdma.Error, world.all_reduce, wrong, op)
                self.assertRaisesRegex(usbrdma.Error, "disagree", world.all_reduce, np.ones(rank))
                self.assertRaises(TypeError if rank else usbrdma.Error, world.broadcast, "text" if rank else own)
                self.assertEqual(world.split(rank % 2).size, 2 - rank % 2)
                if rank == 0:
                    self.assertEqual({world.recv_any(own).source for _ in range(2)}, {1, 2})
                else:
                    self.assertEqual(world.subgroup([2, 1]).rank, 2 - rank)
                    self.assertRaisesRegex(usbrdma.Error, "belongs to a group", world.peer(0).close)
                    world.peer(0).send(own)
                return usbrdma.models.sync(world, self.folder / str(rank), exclude="*.log", follow_links=rank == 0)

        (self.folder / "0").mkdir()
        (self.folder / "0/run.log").write_text("left out")
        (self.folder / "elsewhere").write_bytes(bytes(range(256)) * 5000)
        (self.folder / "0/weights").symlink_to("../elsewhere")
        with ThreadPoolExecutor(3) as pool:
            reports = list(pool.map(rank_of, range(3)))
        self.assertEqual([each.bytes_received for each in reports], [0, 1_280_000, 1_280_000])
        self.assertEqual((self.folder / "2/weights").read_bytes(), bytes(range(256)) * 5000)

    def test_a_model_is_pulled_and_read_from_a_store(self):
        weights = np.random.default_rng(0).bytes(3_000_000)
        (self.folder / "store/small").mkdir(parents=True)
        (self.folder / "store/small/weights").write_bytes(weights)
        self.start(TOOL, "serve", "store", "--listen", "127.0.0.1:7480")
        for _ in range(600):
            try:
                served = usbrdma.models.open("127.0.0.1:7480", "small")
                break
            except usbrdma.Error:
                time.sleep(0.05)
        with served:
            self.assertEqual(served.files, {"weights": 3_000_000})
            served.read("weights", 17, part := np.zeros(500_000, np.float32))
            self.assertEqual(part.tobytes(), weights[17:2_000_017])
            with self.assertRaises(usbrdma.Error) as caught:
                served.read("absent", 0, part)
            self.assertEqual((caught.exception.code, caught.exception.errno), (Code.SYSTEM, errno.ENOENT))
        for outcome in ("fetched", "hit"):
            model = usbrdma.models.pull("127.0.0.1:7480", "small", cache=self.folder / "cache", cache_size=10**8)
            self.assertEqual((model.outcome, (model.path / "weights").read_bytes()), (outcome, weights))

        (self.folder / "store/small/old.bin").write_bytes(bytes(10))
        self.assertEqual(usbrdma.models.list_store("127.0.0.1:7480"), [("small", 2, 3_000_010)])
        choice = {"cache": self.folder / "other", "exclude": ["*.bin", ".git"]}
        model = usbrdma.models.pull("127.0.0.1:7480", "small", cache_size=10**8, pin=True, **choice)
        self.assertEqual(usbrdma.models.list_cache(choice["cache"]),
                         [("small", 1, 3_000_000, model.path, "127.0.0.1:7480", True, True)])
        usbrdma.models.unpin("small", **choice)
        self.assertFalse(usbrdma.models.list_cache(choice["cache"])[0].pinned)
        self.assertRaisesRegex(usbrdma.Error, "cannot exclude", usbrdma.models.unpin, "small", exclude="/")


class Processes(Case):
    def test_a_clean_environment_runs_two_ranks_with_its_own_tool_and_no_pytorch(self):
        job = """if True:
            import array, importlib.util, usbrdma
            assert not importlib.util.find_spec("torch")
            with usbrdma.join() as world:
                world.all_reduce(total := array.array("i", [world.rank + 20]))
                print("total", total[0])"""
        output = self.finish(self.start(TOOL, "run", "-n", 2, "--", CLEAN / "bin/python", "-c", job))[0]
        self.assertEqual(output.count("total 41"), 2)

    def test_the_tour_runs(self):
        output = self.finish(self.start(sys.executable, ROOT / "examples/python_tour.py"))[0]
        self.assertEqual(output.split("\n"), ["4000000 bytes", "15.0", "done", ""])

    def test_ctrl_c_ends_a_wait_and_leaves_the_channel_working(self):
        output = self.script(PAIR + """
threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    far.recv(bytearray(2))
except KeyboardInterrupt:
    near.send(b"ok")
    far.recv(word := bytearray(2))
    print(word.decode())""")
        self.assertEqual(output, "ok\n")

    def test_the_interpreter_exits_cleanly_under_daemon_threads_and_pending_operations(self):
        output = self.script(PAIR + """
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
slow = Slow()
pending = [far.recv.start(bytearray(1)), listener.accept.start(), near.expose(bytearray(9), usbrdma.Access.READ)]
for _ in range(3):
    threading.Thread(target=usbrdma.listen("127.0.0.1:0").accept, daemon=True).start()""")
        self.assertEqual(output, "")

    def test_a_forked_child_cannot_use_its_parents_objects_but_can_make_its_own(self):
        output = self.script(PAIR + """
pending = far.recv.start(word := bytearray(2))
if os.fork() == 0:
    try:
        near.send(b"no")
    except usbrdma.Error as error:
        print(error)
    del near, far, pending
    own = usbrdma.listen("127.0.0.1:0")
    usbrdma.connect(own.addresses[0]).close()
    sys.exit()
assert os.wait()[1] == 0
near.send(b"ok")
pending.result()
print(word.decode())""", PYTHONWARNINGS="ignore::DeprecationWarning")
        self.assertRegex(output, "forked from\nok\n")

    def test_the_codes_are_those_of_the_library(self):
        header = (ROOT / "include/usbrdma/core/error.hpp").read_text()
        names = re.findall(r"^  (\w+)", header.split("enum class errc {")[1].split("};")[0], re.MULTILINE)
        self.assertEqual(list(enumerate(["system", *names])), [(code, code.name.lower()) for code in Code])
