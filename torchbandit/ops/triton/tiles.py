"""Pieces that the kernels share.

Sizes are run-time arguments, never specialised on, since each new size would compile afresh.
"""

import triton
import triton.language as tl


def padded(size: int) -> int:
    """Tiles are powers of two, and a matrix product needs at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@triton.jit
def number(value: tl.constexpr, like):
    """A bare literal would be rounded to float32."""
    return tl.full([1, 1], value, like.dtype)


@triton.jit
def block(pointer, rows, row_count, columns, column_count, stride):
    """Part of a row-major matrix, with zeros outside it."""
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(pointer + rows[:, None] * stride + columns[None, :], inside, 0.0)


@triton.jit
def store_block(pointer, rows, row_count, columns, column_count, values):
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(pointer + rows[:, None] * column_count + columns[None, :], values, inside)


@triton.jit
def line(pointer, columns, count):
    """Part of a vector, as one row."""
    return tl.load(pointer + columns, columns < count, 0.0)[None, :]


@triton.jit
def product(a, b, total):
    """total + a b. In float32, three TF32 products make up the full precision."""
    if a.dtype == tl.float64:
        return tl.dot(a, b, total, input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(a, b, total, input_precision="tf32x3")
