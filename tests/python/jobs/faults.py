"""Three ranks go through mistakes, faults and the ends of groups. Each step has a group of its own."""

import atexit
import contextlib
import gc
import os
import signal
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import checkpoint

RANK = int(os.environ["RANK"])
# It outlives the groups, as torchrun's does.
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 3, RANK == 0)
SHORT = timedelta(seconds=0.3)


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def meet(name, ranks=range(3)):
    store.set(f"{name} {RANK}", "")
    store.wait([f"{name} {rank}" for rank in ranks])


def works():
    dist.all_reduce(total := torch.ones(3))
    assert total.tolist() == [3, 3, 3]


def mistakes_fail_only_their_call():
    with raises(dist.DistBackendError, "rank 2 called all_reduce (sum) of 5 float32"):
        dist.all_reduce(torch.ones(5 if RANK == 2 else 4))
    with raises(dist.DistBackendError, "rank 1 called broadcast of 4 int64"):
        dist.broadcast(torch.ones(4, dtype=torch.long if RANK == 1 else torch.float), 0, async_op=True).wait()
    with raises(RuntimeError, "rank 2 called all_reduce"):
        dist.all_reduce(torch.ones(5 if RANK == 2 else 4), async_op=True).get_future().wait()
    with raises(ValueError, "BAND", "float32"):
        dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND)
    with raises(ValueError, "SUM", "float8"):
        dist.all_reduce(torch.ones(4).to(torch.float8_e5m2))
    with raises(ValueError, "split sizes"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [2, 2, 2])
    with raises(*((ValueError, "BAND") if RANK == 1 else (dist.DistBackendError, "rank 1", "invalid arguments"))):
        dist.all_reduce(torch.ones(4, dtype=torch.float if RANK == 1 else torch.int), dist.ReduceOp.BAND)
    with raises(ValueError, "meta"):
        dist.all_reduce(torch.ones(4, device="meta"))
    if RANK == 0:
        for sent in (torch.ones(3), torch.ones(9), torch.ones(4, dtype=torch.int32)):
            dist.send(sent, 1)
    for words in ["rank 0 sent 12 bytes", "rank 0", "int32"] * (RANK == 1):
        with raises(dist.DistBackendError, words):
            dist.recv(torch.ones(4), 0)
    works()


def work_goes_on_while_the_caller_is_elsewhere():
    large, dropped = torch.ones(2_000_000), torch.ones(2, 2).t()
    if RANK == 0:
        work = dist.all_reduce(large, async_op=True)
        assert not work.is_completed()
    meet("started")
    if RANK != 0:
        work = dist.all_reduce(large, async_op=True)
        work.wait()
    meet("ended")  # Rank 0 has made no call since it started.
    assert work.get_future().wait()[0].eq(3).all()
    dist.all_reduce(dropped, async_op=True)
    gc.collect()
    nested = dist.barrier(async_op=True).get_future().then(lambda _: dist.barrier(async_op=True).get_future().wait())
    nested.wait()
    assert dropped.eq(3).all()


def checkpoints_are_saved_and_loaded():
    checkpoint.async_save({"weights": torch.arange(4)}, checkpoint_id="saved").result()
    checkpoint.load(loaded := {"weights": torch.zeros(4, dtype=torch.long)}, checkpoint_id="saved")
    assert loaded["weights"].tolist() == [0, 1, 2, 3]


def timeouts_name_the_rank():
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    if RANK == 0:
        with raises(dist.DistBackendError, "rank 1", "rank 2", "monitored_barrier"):
            dist.monitored_barrier(timeout=SHORT, wait_all_ranks=True)
    meet("monitored")
    if RANK != 0:
        with raises(dist.DistBackendError, "rank 1"):
            dist.monitored_barrier(timeout=timedelta(seconds=60))
    else:
        work = dist.barrier(async_op=True)
        with raises(dist.DistBackendError, "rank 1", "rank 2"):
            work.wait(SHORT)
    meet("waited")
    (work if RANK == 0 else dist.barrier(async_op=True)).wait()
    hasty = dist.new_group([0, 1], timeout=timedelta(seconds=2))
    if RANK == 0:
        receive = dist.irecv(torch.ones(1), 1, group=hasty)
        with raises(dist.DistBackendError, "rank 1", "did not call"):
            dist.barrier(hasty)
        with raises(dist.DistBackendError, "from rank 1"):
            receive.wait()
    works()


def ctrl_c_ends_a_wait():
    if RANK == 0:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            works()
    meet("interrupted")
    with raises(dist.DistError, "rank 0", "cancelled"):
        works()


def forked_workers_do_no_harm():
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for _ in loader:
        works()
    if (child := os.fork()) == 0:
        with raises(Exception, "forked"):
            works()
        atexit._run_exitfuncs()
        os._exit(0)  # PyTorch's store hangs if a child destroys it.
    assert os.waitpid(child, 0)[1] == 0
    works()


def a_lost_rank_is_named():
    works()
    meet("complete")
    if RANK == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(dist.DistNetworkError, "rank 2"):
        works()


for step in [
    mistakes_fail_only_their_call, work_goes_on_while_the_caller_is_elsewhere, timeouts_name_the_rank,
    checkpoints_are_saved_and_loaded, ctrl_c_ends_a_wait, forked_workers_do_no_harm, a_lost_rank_is_named,
]:
    time.sleep(0.1 if RANK == 0 else 0)  # The others then find the keys of the last group first.
    dist.init_process_group("usbrdma", store=store, rank=RANK, world_size=3)
    step()
    dist.destroy_process_group()

for turn, missing in enumerate(["rank 1, rank 2", "rank 2"]):
    if turn == RANK:
        with raises(dist.DistStoreError, f"{missing} of 3 did not arrive"):
            dist.init_process_group("usbrdma", store=store, rank=RANK, world_size=3, timeout=SHORT)
    meet(f"failed {turn}", range(2))

# What a rank sends just before it exits arrives, with no destroy_process_group.
dist.init_process_group("usbrdma", store=store, rank=RANK, world_size=2)
if RANK == 1:
    dist.irecv(torch.ones(1), 0).get_future().then(print)
    for number in range(100):
        dist.send(torch.full((1000,), number), 0)
else:
    time.sleep(1)
    for number in range(100):
        dist.recv(arrived := torch.full((1000,), -1), 1)
        assert arrived.eq(number).all()
