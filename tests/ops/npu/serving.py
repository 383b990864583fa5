"""Plain float64 references and input builders for the tests of the serving operators."""

import pytest
import torch

from ops.harness import check, to_npu


def half(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def bfloat(*shape):
    return half(*shape, dtype=torch.bfloat16)


def int8(*shape, bound=127):
    return torch.randint(-bound, bound + 1, shape, dtype=torch.int8)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def triangle(size, dtype=torch.bool):
    return torch.ones(size, size, dtype=dtype).triu(1)


def saturate(values):
    return values.round().clip(-128, 127).to(torch.int8)


def attention(query, key, value, scale, sees=None, bias=None):
    """Head by head, for (tokens, heads, size). `sees(i, j)` takes a query's and a key's index."""
    results, lses = [], []
    i, j = torch.meshgrid(torch.arange(len(query)), torch.arange(len(key)), indexing="ij")
    for head in range(query.shape[1]):
        shared = head * key.shape[1] // query.shape[1]
        scores = query[:, head].double() @ key[:, shared].double().T * scale
        if bias is not None:
            scores = scores + bias.expand(query.shape[1], -1, -1)[head]
        if sees is not None:
            scores = scores.where(sees(i, j), -torch.inf)
        results.append(scores.softmax(1).nan_to_num() @ value[:, shared].double())
        lses.append(scores.logsumexp(1))
    return torch.stack(results, 1), torch.stack(lses, 1)


def bottom_right(queries, keys):
    return lambda i, j: j <= i + len(keys) - len(queries)


def packed_attention(query, counts, keys, values, scale, causal=False):
    parts = [
        attention(q, k, v, scale, bottom_right(q, k) if causal else None)
        for q, k, v in zip(query.split(counts), keys, values, strict=True)
    ]
    return [torch.cat(part) for part in zip(*parts, strict=True)]


def block_table(lengths, block_size):
    """Distinct blocks in a shuffled order."""
    width = -(-max(lengths) // block_size)
    return torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)


def paginate(sequences, table, block_size):
    """A (blocks, block size, ...) cache. Unused slots hold NaN where the dtype has it."""
    first = sequences[0]
    filler = torch.nan if first.is_floating_point() else 99
    cache = first.new_full((table.numel(), block_size, *first.shape[1:]), filler)
    for blocks, sequence in zip(table, sequences, strict=True):
        for position, token in enumerate(sequence):
            cache[blocks[position // block_size], position % block_size] = token
    return cache


def nz_order(cache):
    """(blocks, block size, ...) to (blocks, values / lanes, block size, lanes)."""
    lanes = 32 if cache.dtype == torch.int8 else 16
    return torch.stack(cache.flatten(2).split(lanes, 2), 1)


def with_tokens(cache, slots, tokens):
    cache = cache.to(tokens.dtype, copy=True)
    for slot, token in zip(slots, tokens, strict=True):
        if slot >= 0:
            cache[slot // cache.shape[1], slot % cache.shape[1]] = token.view(cache.shape[2:])
    return cache


def turned(x, cos, sin):
    """Rope on two halves."""
    a, b = x.double().chunk(2, -1)
    return x * cos.double() + torch.cat([-b, a], -1) * sin.double()


def evens_first(x):
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def rms(x, gamma, epsilon):
    return torch.nn.functional.rms_norm(x.double(), gamma.shape, gamma.double(), epsilon)


def expect(operator, results, /, *args, writes=None, opcheck=False, terms=1, **kwargs):
    """`check` with results that are already known. `writes` maps keywords to their new values.

    `opcheck="static"` spares tracing with symbolic sizes, for a form of a function that has had it.
    """

    def reference(*_, **given):
        for name, value in (writes or {}).items():
            given[name].copy_(value.reshape(given[name].shape))
        return results

    if opcheck == "static":
        inputs = to_npu((args, kwargs))
        name = torch._C._jit_resolve_packet(operator._qualified_op_name, *inputs[0], **inputs[1])
        tests = ("test_schema", "test_faketensor", "test_aot_dispatch_static")
        torch.library.opcheck(getattr(operator, name), *inputs, test_utils=tests)
    return check(operator, reference, *args, terms=terms, opcheck=opcheck is True, **kwargs)


def refuses(operator, message, /, *args, error=RuntimeError, **kwargs):
    args, kwargs = to_npu((args, kwargs))
    with pytest.raises(error, match=message):
        operator(*args, **kwargs)
