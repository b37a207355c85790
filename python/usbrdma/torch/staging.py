"""Gives the library the memory of tensors.

A contiguous CPU tensor is used where it lies. Any other goes through a contiguous copy, which for a
GPU's tensor is in pinned memory.
"""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from usbrdma._core import DataType, Memory, Reduce

Copies = list[tuple[Tensor, Tensor]]
"""Each tensor that gets its result from a copy, with that copy."""

_TYPES = {
    torch.bool: DataType.BOOLEAN,
    torch.int8: DataType.INT8,
    torch.uint8: DataType.UINT8,
    torch.int16: DataType.INT16,
    torch.uint16: DataType.UINT16,
    torch.int32: DataType.INT32,
    torch.uint32: DataType.UINT32,
    torch.int64: DataType.INT64,
    torch.uint64: DataType.UINT64,
    torch.float16: DataType.FLOAT16,
    torch.bfloat16: DataType.BFLOAT16,
    torch.float32: DataType.FLOAT32,
    torch.float64: DataType.FLOAT64,
}
_COMPLEX_TYPES = {torch.complex32: DataType.FLOAT16, torch.complex64: DataType.FLOAT32, torch.complex128: DataType.FLOAT64}
_FLOATS = {dtype for dtype in _TYPES if dtype.is_floating_point}
_INTEGERS = set(_TYPES) - _FLOATS

# Each operation, with the dtypes that have it. A ReduceOp hashes as its number, which is five times
# as quick to look up as its `op`.
_OPERATIONS = {
    ReduceOp.SUM: (Reduce.SUM, {*_TYPES, *_COMPLEX_TYPES}),
    ReduceOp.AVG: (Reduce.AVERAGE, {*_TYPES, *_COMPLEX_TYPES} - {torch.bool}),
    ReduceOp.PRODUCT: (Reduce.PRODUCT, set(_TYPES)),
    ReduceOp.MIN: (Reduce.MIN, set(_TYPES)),
    ReduceOp.MAX: (Reduce.MAX, set(_TYPES)),
    ReduceOp.BAND: (Reduce.BIT_AND, _INTEGERS),
    ReduceOp.BOR: (Reduce.BIT_OR, _INTEGERS),
    ReduceOp.BXOR: (Reduce.BIT_XOR, _INTEGERS),
}
_BY_NUMBER = {hash(ReduceOp(kind)): entry for kind, entry in _OPERATIONS.items()}
PLAIN_REDUCTIONS = {
    (number, dtype): (op, _TYPES[dtype]) for number, (op, dtypes) in _BY_NUMBER.items() for dtype in dtypes & set(_TYPES)
}
"""By the hash of a ReduceOp and a dtype that is not complex."""


def reduction(op: ReduceOp, tensor: Tensor) -> Reduce:
    found = _BY_NUMBER.get(hash(op))
    if found is None or tensor.dtype not in found[1]:
        name = op.op.name  # type: ignore[attr-defined]
        raise ValueError(f"usbrdma has no ReduceOp.{name} for {tensor.dtype}")
    return found[0]


def source(tensor: Tensor) -> Memory:
    """Memory that an operation only reads."""
    return updated(tensor, [])


def target(tensor: Tensor, copies: Copies) -> Memory:
    """Memory that an operation fills."""
    return updated(tensor, copies, is_read=False)


def updated(tensor: Tensor, copies: Copies, is_read: bool = True) -> Memory:
    """Memory that an operation reads and overwrites."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg() or tensor.is_conj():
        tensor = _stage(tensor, copies, is_read)
    if kind := _TYPES.get(tensor.dtype):
        return Memory(tensor, tensor.data_ptr(), tensor.numel(), kind)
    if kind := _COMPLEX_TYPES.get(tensor.dtype):
        return Memory(tensor, tensor.data_ptr(), 2 * tensor.numel(), kind)
    if tensor.is_quantized:
        raise ValueError(f"usbrdma cannot move {tensor.dtype} tensors: send their int_repr()")
    return Memory(tensor, tensor.data_ptr(), tensor.nbytes, DataType.BYTE)


def _stage(tensor: Tensor, copies: Copies, is_read: bool) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_meta:
        raise ValueError(f"usbrdma needs a dense tensor with data, not a {tensor.layout} one on {tensor.device}")
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)
    if is_read:
        staged.copy_(tensor.detach())
    copies.append((tensor, staged))
    return staged


def copy_back(copies: Copies) -> None:
    # Only in this mode may any thread write to a tensor that was made in it.
    with torch.inference_mode():
        for tensor, staged in copies:
            tensor.data.copy_(staged)
