"""Adds rows to those of a half-precision table that indices name, and touches no other."""

from typing import Any

import torch

from torch_npu._kernels.emitter import I8, I64
from torch_npu._kernels.routines import LANES, RowAddition
from torch_npu._kernels.routines.code import Code, Int

_GOLDEN = 0x9E3779B1  # spreads regular indices over the buckets


def build(code: Code, dtype: torch.dtype, index_dtype: torch.dtype) -> None:
    words: Any = code.words(RowAddition)
    b = code.b

    def index(entry: Int) -> Int:
        return code.integer(words.indices + entry * index_dtype.itemsize, index_dtype)

    # Entries are counted from 1 in the links and the buckets, so that 0 is none.
    links, followers, buckets = (words.links + words.entries * (8 * i) for i in range(3))
    with b.if_then(words.is_linked.equals(0)):
        overlap = b.and_(
            words.rows < words.table + words.height * words.table_stride,
            words.table < words.rows + words.entries * words.row_stride + 1,
        )
        with code.count(0, words.entries) as entry:
            row = index(entry)
            is_outside = b.icmp_unsigned(">=", row.value, words.height.value)
            with b.if_then(b.or_(is_outside, overlap), likely=False):
                code.write(words.declined, I8(1))
                b.ret_void()
            start = (row * _GOLDEN) >> 16
            probe = code.variable(I64(0))
            with code.loop(probe, words.buckets.value, 1) as tried:
                bucket = buckets + ((start + code.int(tried)) & (words.buckets - 1)) * 8
                last = code.integer(bucket)
                is_ours = index(code.choose(last.equals(0), entry, last - 1)).equals(row)
                with b.if_then(is_ours):
                    with b.if_then(last > 0):
                        code.write(links + (last - 1) * 8, entry + 1)
                        code.write(followers + entry * 8, 1)
                    code.write(bucket, entry + 1)
                    b.branch(found := b.append_basic_block())
            b.unreachable()  # there are more buckets than entries
            b.position_at_end(found)
        b.ret_void()

    with b.if_then(code.integer(words.declined, torch.int8).differs(0)):
        b.ret_void()
    alpha = code.as_float(words.alpha)
    with code.tasks() as entry, b.if_then(code.integer(followers + entry * 8).equals(0)):
        target, column = words.table + index(entry) * words.table_stride, code.variable(I64(0))
        for lanes in 4 * LANES, 8, 1:
            with code.loop(column, words.width.value, lanes) as at:
                offset = code.int(at) * dtype.itemsize
                total = code.variable(code.floats(target + offset, dtype, lanes))
                left = code.variable((code.int(-1) - entry).value)  # negated, so that 0 ends it
                with code.loop(left, I64(0), 0) as negated:
                    current = code.int(-1) - code.int(negated)
                    row = code.floats(
                        words.rows + current * words.row_stride + offset, dtype, lanes
                    )
                    code.add_product(total, code.spread(alpha, lanes), row)
                    b.store(b.neg(code.integer(links + current * 8).value), left)
                code.write(target + offset, code.narrow(b.load(total), dtype))
