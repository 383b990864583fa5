import pytest
import torch

import torch_npu
from ops.harness import check, leaves, to_npu

STEPS, BATCH, FEATURES, HIDDEN = 3, 2, 5, 4
FLAGS = (True, 1, 0.0, True, False, False)
DTYPES = (torch.float32, torch.float16)


def lstm_cell(x, w_ih, w_hh, h, c, b_ih, b_hh):
    new_h, new_c = torch.lstm_cell(x, (h, c), w_ih.T, w_hh.T, b_ih, b_hh)
    i, f, j, o = (x @ w_ih + h @ w_hh + b_ih + b_hh)[None].split(HIDDEN, dim=2)
    gates = i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid(), new_c[None].tanh()
    return new_h[None], new_h, new_c, *gates


def lstm(x, weight, bias, seq_mask, h, c, *flags):
    """Each sequence by itself, step by step."""
    *_, masked, backwards = flags
    lengths = seq_mask[:, :, 0].sum(0) if seq_mask.dim() == 3 else seq_mask
    results = x.new_zeros(8, STEPS, BATCH, HIDDEN)
    for b in range(BATCH):
        state = h[:, b], c[:, b]
        for t in range(STEPS)[:: -1 if backwards else 1]:
            y, *new = lstm_cell(x[t, b, None], *weight.split(FEATURES), *state, bias, 0 * bias)
            if masked and t >= lengths[b]:
                y, new[:2] = 0 * y, state
            state = new[:2]
            results[:, t, b] = torch.stack([value.flatten() for value in (y, *new)])
    return results.unbind()


def lstm_tensors(dtype, seq_mask):
    state = (1, BATCH, HIDDEN)
    x, h, c = leaves((STEPS, BATCH, FEATURES), state, state, dtype=dtype)
    return x, *leaves((FEATURES + HIDDEN, 4 * HIDDEN), 4 * HIDDEN, dtype=dtype), seq_mask, h, c


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backwards", [False, True])
def test_lstm(dtype, backwards):
    once = dtype == torch.float32 and backwards
    tensors = lstm_tensors(dtype, torch.tensor([3, 1], dtype=torch.int32))
    check(torch_npu.npu_lstm, lstm, *tensors, *FLAGS, False, backwards, opcheck=once and "static")
    check(torch_npu.npu_lstm, lstm, *tensors, *FLAGS, True, backwards)


def test_lstm_of_a_packed_sequence():
    mask = torch.tensor([[1, 1], [1, 1], [1, 0]])[..., None].expand(-1, -1, HIDDEN).half()
    x, *tensors = lstm_tensors(torch.float16, mask)
    args = x, torch.tensor([2, 2, 1]), *tensors, *FLAGS, True, False
    check(torch_npu.npu_lstm_data, lambda x, _, *rest: lstm(x, *rest), *args, opcheck="static")


@pytest.mark.parametrize("dtype", DTYPES)
def test_lstm_cell(dtype):
    weights, state = [(FEATURES, 4 * HIDDEN), (HIDDEN, 4 * HIDDEN)], (BATCH, HIDDEN)
    tensors = leaves((BATCH, FEATURES), *weights, state, state, *[4 * HIDDEN] * 2, dtype=dtype)
    check(torch_npu.npu_lstm_cell, lstm_cell, *tensors, opcheck=dtype == torch.float32)


def gru(x, h, w_input, w_hidden, b_input, b_hidden, *_):
    y, _ = torch.gru(x, h[None], [w_input.T, w_hidden.T, b_input, b_hidden], *FLAGS)
    from_state = torch.cat([h[None], y[:-1]]) @ w_hidden + b_hidden
    from_input = x @ w_input + b_input
    reset, update, _ = (from_input + from_state).sigmoid().split(HIDDEN, dim=2)
    new = (from_input[..., -HIDDEN:] + reset * from_state[..., -HIDDEN:]).tanh()
    return y, y, update, reset, new, from_state[..., -HIDDEN:]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gru(dtype):
    weights = (FEATURES, 3 * HIDDEN), (HIDDEN, 3 * HIDDEN), 3 * HIDDEN, 3 * HIDDEN
    tensors = leaves((STEPS, BATCH, FEATURES), (BATCH, HIDDEN), *weights, dtype=dtype)
    once = dtype == torch.float32 and "static"
    check(torch_npu.npu_gru, gru, *tensors, torch.empty(0), *FLAGS, opcheck=once)


def test_lstm_refusals():
    x, weight, *rest = to_npu(lstm_tensors(torch.float32, torch.empty(0)))
    with pytest.raises(RuntimeError, match=r"weight has shape \(16, 9\), but it must be \(9, 16\)"):
        torch_npu.npu_lstm(x, weight.T, *rest, *FLAGS, False, False)
    with pytest.raises(RuntimeError, match="input has dtype bfloat16"):
        torch_npu.npu_lstm(x.bfloat16(), weight, *rest, *FLAGS, False, False)
