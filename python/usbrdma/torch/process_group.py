"""The process group: each of PyTorch's calls, as operations of a `usbrdma.Group`."""

# PyTorch's stubs overload these methods in ways that no Python method can.
# mypy: disable-error-code="override, assignment"

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions

from usbrdma import _core
from usbrdma.channel import ALL_BITS
from usbrdma.errors import Error
from usbrdma.group import Group
from usbrdma.torch.staging import (
    PLAIN_REDUCTIONS,
    Copies,
    copy_back,
    reduction,
    source,
    target,
    updated,
)
from usbrdma.torch.work import Finished, InFlight, Receive, Work, translate

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., dist.Work])

_FINISHED = Finished()
_USER_TAGS = 2**32  # PyTorch's tags are 32-bit integers. Those above are the monitored barriers'.


def _only(items: Sequence[T]) -> T:
    """The methods of PyTorch's own groups also take a tensor in place of a list of one."""
    if type(items) is not list and isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"usbrdma takes one tensor from each rank, not {len(items)}")
    return items[0]


def _reduce_op(opts: Any) -> Any:
    """The methods of PyTorch's own groups also take an operation in place of the options."""
    try:
        return opts.reduceOp
    except AttributeError:
        return opts if type(opts) is dist.ReduceOp else dist.ReduceOp(opts or dist.ReduceOp.SUM)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _split(memory: _core.Memory, tensor: Tensor, rows: Sequence[int], ranks: int) -> list[_core.Memory]:
    """The blocks of `tensor` that have so many of its rows, or else equally many."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // ranks] * ranks
    if len(rows) != ranks or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"usbrdma: the split sizes {list(rows)} do not share {total} rows among {ranks} ranks")
    width = len(memory) // max(total, 1)
    ends = itertools.accumulate(rows)
    return [memory.slice((end - count) * width, count * width) for end, count in zip(ends, rows, strict=True)]


def _collective(count_steps: Callable[..., int] = lambda *_: 1) -> Callable[[F], F]:
    """Keeps the ranks in step when one's arguments are wrong."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call_or_decline(self: "ProcessGroup", *args: Any, **kwargs: Any) -> dist.Work:
            turns = self._turns
            try:
                return method(self, *args, **kwargs)
            except Exception:
                for _ in range(count_steps(*args) if self._turns == turns else 0):
                    self.group._decline()
                raise

        return cast(F, call_or_decline)

    return decorate


def _length_of(position: int) -> Callable[..., int]:
    return lambda *args: len(args[position])


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = False

    def __init__(self, group: Group, timeout: timedelta, name: str) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg,arg-type]
        self.group = group
        """The `usbrdma.Group` underneath, whose `peer(rank).lanes` shows the cables in use."""
        self._core = group._core
        self._timeout = timeout
        self._name = name
        self._description = ""
        self._barriers = 0
        self._turns = 0
        self._in_flight = InFlight()

    @property
    def _device_types(self) -> list[torch.device]:
        """Checkpoints and object collectives put their tensors there."""
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return "usbrdma"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        # A token takes some ninety of these, and the general path takes half as long again.
        if type(opts) is AllreduceOptions and not opts.asyncOp and len(tensors) == 1 and not self._in_flight.staged:
            tensor = tensors[0]
            plain = PLAIN_REDUCTIONS.get((hash(opts.reduceOp), tensor.dtype))
            if plain and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and (address := tensor.data_ptr()):
                try:
                    self._core.all_reduce(_core.Memory(tensor, address, tensor.numel(), plain[1]), plain[0]).run()
                except Error as error:
                    raise translate(error) from error
                return _FINISHED
        return self._allreduce_any(tensors, opts)

    @_collective()
    def _allreduce_any(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        tensor = _only(tensors)
        op = reduction(_reduce_op(opts), tensor)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op)
        copies: Copies = []
        return self._run([self._core.all_reduce(updated(tensor, copies), op)], [tensor], copies, opts)

    @_collective(_length_of(0))
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        copies: Copies = []
        steps = [self._core.all_reduce(updated(each, copies), reduction(_reduce_op(opts), each)) for each in tensors]
        return self._run(steps, tensors, copies, opts)

    @_collective()
    def reduce(self, tensors: list[Tensor], opts: Any = None, op: Any = None) -> dist.Work:
        tensor = _only(tensors)
        how = reduction(_reduce_op(op if isinstance(opts, int) else opts), tensor)
        copies: Copies = []
        return self._run([self._core.reduce(updated(tensor, copies), how, _root(opts))], [tensor], copies, opts)

    @_collective()
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor, root = _only(tensors), _root(opts)
        copies: Copies = []
        memory = source(tensor) if root == self.group.rank else target(tensor, copies)
        return self._run([self._core.broadcast(memory, root)], [tensor], copies, opts)

    @_collective()
    def allgather(self, output_tensors: list[Any], input_tensors: list[Tensor], opts: Any = None) -> dist.Work:
        outputs = output_tensors if isinstance(input_tensors, Tensor) else _only(output_tensors)
        copies: Copies = []
        step = self._core.all_gather(source(_only(input_tensors)), [target(each, copies) for each in outputs])
        return self._run([step], outputs, copies, opts)

    @_collective(_length_of(1))
    def allgather_coalesced(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        copies: Copies = []
        steps = [
            self._core.all_gather(source(tensor), [target(each, copies) for each in outputs])
            for tensor, *outputs in zip(inputs, *output_lists, strict=True)
        ]
        return self._run(steps, [each for outputs in output_lists for each in outputs], copies, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_collective(_length_of(1))
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        copies: Copies = []
        steps = [self._core.all_gather(source(part), target(whole, copies)) for whole, part in zip(outputs, inputs, strict=True)]
        return self._run(steps, outputs, copies, opts)

    @_collective()
    def gather(self, output_tensors: list[Any], input_tensors: list[Tensor], opts: Any = None) -> dist.Work:
        outputs = output_tensors if isinstance(input_tensors, Tensor) or not output_tensors else _only(output_tensors)
        copies: Copies = []
        step = self._core.gather(source(_only(input_tensors)), [target(each, copies) for each in outputs], _root(opts))
        return self._run([step], outputs, copies, opts)

    @_collective()
    def scatter(self, output_tensors: list[Tensor], input_tensors: list[Any], opts: Any = None) -> dist.Work:
        inputs = input_tensors if isinstance(output_tensors, Tensor) or not input_tensors else _only(input_tensors)
        output = _only(output_tensors)
        copies: Copies = []
        step = self._core.scatter([source(each) for each in inputs], target(output, copies), _root(opts))
        return self._run([step], [output], copies, opts)

    @_collective()
    def reduce_scatter(self, output_tensors: list[Tensor], input_tensors: list[Any], opts: Any = None) -> dist.Work:
        inputs = input_tensors if isinstance(output_tensors, Tensor) else _only(input_tensors)
        output = _only(output_tensors)
        op = reduction(_reduce_op(opts), output)
        copies: Copies = []
        step = self._core.reduce_scatter([source(each) for each in inputs], target(output, copies), op)
        return self._run([step], [output], copies, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_collective(_length_of(1))
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        copies: Copies = []
        steps = [
            self._core.reduce_scatter(source(whole), target(part, copies), reduction(_reduce_op(opts), part))
            for part, whole in zip(outputs, inputs, strict=True)
        ]
        return self._run(steps, outputs, copies, opts)

    @_collective()
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        copies: Copies = []
        step = self._core.all_to_all([source(each) for each in inputs], [target(each, copies) for each in outputs])
        return self._run([step], outputs, copies, opts)

    @_collective()
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> dist.Work:
        copies: Copies = []
        sent, received = source(input), target(output, copies)
        if output_splits or input_splits:
            size = self.group.size
            step = self._core.all_to_all(_split(sent, input, input_splits, size), _split(received, output, output_splits, size))
        else:
            step = self._core.all_to_all(sent, received)
        return self._run([step], [output], copies, opts)

    # The names that these had before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        limit = getattr(opts, "timeout", timedelta(0))
        if limit <= timedelta(0):
            return self._run([self._core.barrier()], [], [], opts)
        return self._in_flight.add(Work([self._core.barrier()], [], [], self._describe_wait, limit))

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        step = self._peer(dstRank).send(source(_only(tensors)), tag % _USER_TAGS)
        return self._in_flight.add(Work([step], [], [], lambda: f"waiting for rank {dstRank} to receive", self._timeout))

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        tensor = _only(tensors)
        copies: Copies = []
        step = self._peer(srcRank).recv(target(tensor, copies), tag % _USER_TAGS, ALL_BITS)
        return self._in_flight.add(Receive(step, tensor, copies, srcRank, self._timeout))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        tensor = _only(tensors)
        copies: Copies = []
        step = self._core.recv_any(target(tensor, copies), tag % _USER_TAGS, ALL_BITS)
        return self._in_flight.add(Receive(step, tensor, copies, None, self._timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Rank 0 waits for the others, and tells them all who was missing. The group goes on working."""
        seconds = (timeout or self._timeout).total_seconds()
        self._barriers += 1
        tag = _USER_TAGS + self._barriers
        is_missing = bytearray(self.group.size)
        if self.group.rank == 0:
            deadline = time.monotonic() + seconds
            for rank in range(1, self.group.size):
                arrival = self._peer(rank).recv(bytearray(), tag, ALL_BITS)
                is_missing[rank] = not _succeeds(arrival, deadline - time.monotonic())
            verdict = bytes(is_missing)
            for rank in range(1, self.group.size):
                is_missing[rank] |= not _succeeds(self._peer(rank).send(verdict, tag), seconds)
        else:
            first = self._peer(0)
            # As with Gloo, the timeout is rank 0's, and starts when that arrives.
            patience = seconds + self._timeout.total_seconds()
            is_missing[0] = not (
                _succeeds(first.send(b"", tag), patience) and _succeeds(first.recv(is_missing, tag, ALL_BITS), patience)
            )
        if missing := [rank for rank, flag in enumerate(is_missing) if flag]:
            who = self._titles(missing if wait_all_ranks else missing[:1])
            raise dist.DistBackendError(f"usbrdma: {who} failed to pass monitored_barrier in {seconds:g} s")

    def shutdown(self) -> None:
        """Other ranks may be waiting for this one's part in a collective, so those end first."""
        for work in list(self._in_flight.works):
            if work.is_bounded:
                work.wait_for_end()
        self.abort()

    def abort(self) -> None:
        for work in list(self._in_flight.works):
            work.cancel()
        try:
            self.group.close()
        except Error as error:
            # An exception would leave PyTorch with half of its groups destroyed.
            warnings.warn(f"usbrdma: {error}", RuntimeWarning, stacklevel=2)

    def _run(self, steps: list[_core.Operation[None]], outputs: list[Tensor], copies: Copies, opts: Any) -> dist.Work:
        self._turns += 1
        if getattr(opts, "asyncOp", True) or len(steps) != 1:
            return self._in_flight.add(Work(steps, outputs, copies, self._describe_wait))
        try:
            steps[0].run()
        except Error as error:
            raise translate(error) from error
        if self._in_flight.staged:
            self._in_flight.copy_back()
        if copies:
            copy_back(copies)
        return _FINISHED

    def _peer(self, rank: int) -> _core.Channel:
        try:
            return self._core.peer(rank)
        except Error as error:
            raise translate(error) from error

    def _titles(self, ranks: list[int]) -> str:
        return ", ".join(f"rank {rank} ({self._core.name(rank)})" for rank in ranks)

    def _describe_wait(self) -> str:
        awaited = self._core.awaited_ranks()
        return f"waiting for {self._titles(awaited)} to call a collective" if awaited else "in a collective"

    def _allreduce_sparse(self, tensor: Tensor, op: _core.Reduce) -> dist.Work:
        """It blocks, since the size of its second step depends on the first."""
        if op is not _core.Reduce.SUM:
            raise ValueError("usbrdma has only ReduceOp.SUM for sparse tensors")
        own = tensor.detach().coalesce()
        shape = torch.tensor([own.values().shape[0], own.sparse_dim(), hash(own.shape)])
        shapes = shape.new_empty(self.group.size, 3)
        self.all_gather_single(shapes, shape).wait()
        if different := [rank for rank, other in enumerate(shapes) if not other[1:].equal(shapes[0, 1:])]:
            raise dist.DistBackendError(f"usbrdma: the sparse tensors of rank 0 and {self._titles(different)} differ in shape")
        indices = [own.indices().new_empty(own.sparse_dim(), count) for count in shapes[:, 0].tolist()]
        values = [own.values().new_empty(count, *own.values().shape[1:]) for count in shapes[:, 0].tolist()]
        self.allgather([indices], [own.indices()]).wait()
        self.allgather([values], [own.values()]).wait()
        total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work([], [tensor], [], self._describe_wait)


def _succeeds(operation: _core.Operation[Any], seconds: float) -> bool:
    """For a monitored barrier, to which a rank that is lost is just missing."""
    if not operation.wait(seconds):
        operation.cancel()
    try:
        operation.run()
    except Error:
        return False
    return True
