"""Every collective on random shapes and dtypes. Saves the outputs, and None where the backend refuses.

usage: collectives.py BACKEND FOLDER
"""

import os
import random
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from pulling import through_a_pull
from torch.distributed import ReduceOp

backend, folder = sys.argv[1:]
warnings.simplefilter("ignore", FutureWarning)
dist.init_process_group(backend)
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS = range(SIZE)
SEED = int(os.environ["USBRDMA_TEST_SEED"])
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Draw:
    """The same choices on every rank. The values are small, so that every order of a sum is exact."""

    def __init__(self, name, number):
        self.random = random.Random(f"{SEED} {name} {number}")
        self.dtype = self.random.choice([*INTEGERS, *FLOATS, torch.bool, torch.complex64])
        self.shape = self.random.choice([[1], [0, 3], [5, 7], [2, 3, 4], [self.random.randrange(300), 257]])
        self.root = self.random.randrange(SIZE)
        ops = [ReduceOp.SUM] + [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX] * (not self.dtype.is_complex)
        ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR] * (self.dtype in INTEGERS) + [ReduceOp.AVG] * (self.dtype in FLOATS)
        self.op = self.random.choice(ops)
        self.is_async = self.random.random() < 0.5
        # Gloo does not take every tensor that has gaps, so it gets the same values without.
        self.has_gaps = self.random.random() < 0.3 and backend != "gloo"
        self.rows = [[self.random.choice([0, 1, 9, 200]) for _ in RANKS] for _ in RANKS]
        self.salt = self.random.randrange(2**32)

    def values(self, *key, rows=None):
        shape = self.shape if rows is None else [rows, *self.shape[1:]]
        generator = torch.Generator().manual_seed(hash((self.salt, *key)) % 2**63)
        tensor = torch.randint(0, 4, shape, generator=generator).to(self.dtype)
        return torch.stack([tensor, tensor], -1)[..., 0] if self.has_gaps else tensor

    def blank(self, rows=None):
        return self.values(-1, rows=rows).zero_()

    def reduced(self, *key, rows=None):
        result, *others = (self.values(rank, *key, rows=rows) for rank in RANKS)
        steps = [(ReduceOp.PRODUCT, torch.mul), (ReduceOp.MIN, torch.minimum), (ReduceOp.MAX, torch.maximum)]
        steps += [(ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or), (ReduceOp.BXOR, torch.bitwise_xor)]
        step = next((function for op, function in steps if op == self.op), torch.add)
        for other in others:
            result = step(result, other)
        return result / SIZE if self.op == ReduceOp.AVG else result

    def call(self, function, *arguments, **keywords):
        if work := function(*arguments, **keywords, async_op=self.is_async):
            work.wait()


# Each returns what it got, and what the definition says.


def all_reduce(d):
    d.call(dist.all_reduce, out := d.values(RANK), d.op)
    return out, d.reduced()


def all_reduce_coalesced(d):
    d.call(dist.all_reduce_coalesced, out := [d.values(RANK, 0), d.values(RANK, 1, rows=2)], d.op)
    return out, [d.reduced(0), d.reduced(1, rows=2)]


def all_reduce_sparse(d):
    dense = [(d.values(rank) == 1).float() for rank in RANKS]
    d.call(dist.all_reduce, out := dense[RANK].to_sparse())
    return out.to_dense(), sum(dense)


def reduce(d):
    d.call(dist.reduce, out := d.values(RANK), d.root, d.op)
    return (out, d.reduced()) if d.root == RANK else ([], [])


def broadcast(d):
    d.call(dist.broadcast, out := d.values(RANK), d.root)
    return out, d.values(d.root)


def all_gather(d):
    d.call(dist.all_gather, out := [d.blank() for _ in RANKS], d.values(RANK))
    return out, [d.values(rank) for rank in RANKS]


def all_gather_uneven(d):
    d.call(dist.all_gather, out := [d.blank(rows) for rows in d.rows[0]], d.values(RANK, rows=d.rows[0][RANK]))
    return out, [d.values(rank, rows=d.rows[0][rank]) for rank in RANKS]


def all_gather_single(d):
    d.call(dist.all_gather_into_tensor, out := d.blank(SIZE * d.shape[0]), d.values(RANK))
    return out, torch.cat([d.values(rank) for rank in RANKS])


def all_gather_coalesced(d):
    out = [[d.blank(), d.blank(2)] for _ in RANKS]
    d.call(dist.all_gather_coalesced, out, [d.values(RANK, 0), d.values(RANK, 1, rows=2)])
    return out, [[d.values(rank, 0), d.values(rank, 1, rows=2)] for rank in RANKS]


def gather(d):
    out = [d.blank() for _ in RANKS] * (d.root == RANK)
    d.call(dist.gather, d.values(RANK), out, d.root)
    return out, [d.values(rank) for rank in RANKS] * (d.root == RANK)


def scatter(d):
    d.call(dist.scatter, out := d.blank(), [d.values(rank) for rank in RANKS] * (d.root == RANK), d.root)
    return out, d.values(RANK)


def reduce_scatter(d):
    d.call(dist.reduce_scatter, out := d.blank(), [d.values(RANK, to) for to in RANKS], d.op)
    return out, d.reduced(RANK)


def reduce_scatter_uneven(d):
    rows = d.rows[0]
    d.call(dist.reduce_scatter, out := d.blank(rows[RANK]), [d.values(RANK, to, rows=rows[to]) for to in RANKS], d.op)
    return out, d.reduced(RANK, rows=rows[RANK])


def reduce_scatter_single(d):
    d.call(dist.reduce_scatter_tensor, out := d.blank(), torch.cat([d.values(RANK, to) for to in RANKS]), d.op)
    return out, d.reduced(RANK)


def all_to_all(d):
    out = [d.blank(d.rows[rank][RANK]) for rank in RANKS]
    d.call(dist.all_to_all, out, [d.values(RANK, to, rows=d.rows[RANK][to]) for to in RANKS])
    return out, [d.values(rank, RANK, rows=d.rows[rank][RANK]) for rank in RANKS]


def all_to_all_single(d):
    d.call(dist.all_to_all_single, out := d.blank(SIZE * d.shape[0]), torch.cat([d.values(RANK, to) for to in RANKS]))
    return out, torch.cat([d.values(rank, RANK) for rank in RANKS])


def all_to_all_uneven(d):
    rows = [d.rows[rank][RANK] for rank in RANKS]
    sent = torch.cat([d.values(RANK, to, rows=d.rows[RANK][to]) for to in RANKS])
    d.call(dist.all_to_all_single, out := d.blank(sum(rows)), sent, rows, d.rows[RANK])
    return out, torch.cat([d.values(rank, RANK, rows=rows[rank]) for rank in RANKS])


def coalescing_manager(d):
    out = [d.blank(SIZE * d.shape[0]), d.blank(SIZE)]
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(out[0], d.values(RANK, 0))
        dist.all_gather_into_tensor(out[1], d.values(RANK, 1, rows=1))
    return out, [torch.cat([d.values(rank, 0) for rank in RANKS]), torch.cat([d.values(rank, 1, rows=1) for rank in RANKS])]


def functional_forms(d):
    parts = [torch.full((SIZE, 3), rank + 1.0) for rank in RANKS]
    world = dist.group.WORLD
    out = [
        functional.all_reduce(parts[RANK], "sum", world),
        functional.all_gather_tensor(parts[RANK], 0, world),
        functional.reduce_scatter_tensor(parts[RANK], "sum", 0, world),
        functional.all_to_all_single(parts[RANK], None, None, world),
    ]
    return [each + 0 for each in out], [sum(parts), torch.cat(parts), sum(parts)[:1], torch.cat([each[:1] for each in parts])]


def batch_with_tags(d):
    to, source = (RANK + d.root % (SIZE - 1) + 1) % SIZE, (RANK - d.root % (SIZE - 1) - 1) % SIZE
    out = [d.blank(), d.blank()]
    steps = [dist.P2POp(dist.isend, d.values(RANK, tag), to, tag=tag) for tag in (0, 1)]
    steps += [dist.P2POp(dist.irecv, out[tag], source, tag=tag) for tag in (1, 0)]
    for work in dist.batch_isend_irecv(steps):
        work.wait()
    return out, [d.values(source, 0), d.values(source, 1)]


def any_source(d):
    d.shape = [rows or 1 for rows in d.shape]  # Gloo cannot receive an empty tensor from any source.
    out = {}
    if d.root != RANK:
        dist.send(d.values(RANK), d.root, tag=5)
    for _ in range(SIZE - 1 if d.root == RANK else 0):
        tensor = d.blank()
        out[dist.recv(tensor, tag=5)] = tensor
    d.call(dist.barrier)
    return out, {rank: d.values(rank) for rank in RANKS if RANK == d.root != rank}


def objects(d):
    gathered, shared, own = [None] * SIZE, [d.values(RANK)], [None]
    dist.all_gather_object(gathered, [RANK] * RANK)
    dist.broadcast_object_list(shared, d.root)
    dist.scatter_object_list(own, [[rank] * rank for rank in RANKS], d.root)
    return [gathered, shared, own], [[[rank] * rank for rank in RANKS], [d.values(d.root)], [[RANK] * RANK]]


def subgroups(d):
    d.call(dist.all_reduce, out := torch.tensor([RANK]), group=parity)
    return out, torch.tensor([sum(RANKS[RANK % 2 :: 2])])


parity = dist.new_group(list(RANKS[RANK % 2 :: 2]), use_local_synchronization=True)
UNEVEN = [all_gather_uneven, reduce_scatter_uneven, all_to_all]
CASES = [
    all_reduce, all_reduce_coalesced, all_reduce_sparse, reduce, broadcast, all_gather, all_gather_single,
    all_gather_coalesced, gather, scatter, reduce_scatter, reduce_scatter_single, all_to_all_single, all_to_all_uneven,
    coalescing_manager, functional_forms, batch_with_tags, any_source, objects, subgroups,
]


def run(cases, numbers):
    outputs = {}
    for case in cases:
        for number in numbers:
            draw = Draw(case.__name__, number)
            try:
                found, defined = case(draw)
            except (RuntimeError, ValueError) as error:
                if backend != "gloo":
                    raise
                print(f"{case.__name__} of {draw.dtype} {draw.shape}: {error}", flush=True)
                found = None
            if backend != "gloo":
                torch.testing.assert_close(found, defined, rtol=0, atol=0, msg=lambda text: f"{case.__name__} {number}: {text}")
            outputs[f"{case.__name__} {number}"] = found
    return outputs


results = run(CASES, range(16))
if backend != "gloo":
    run(UNEVEN, range(16))
    through_a_pull(lambda: run(CASES + UNEVEN, range(2)))
    print("links:", [bool(dist.group.WORLD.group.peer(rank).lanes) for rank in RANKS if rank != RANK])
torch.save(results, f"{folder}/{backend}-{RANK}.pt")
dist.destroy_process_group()
