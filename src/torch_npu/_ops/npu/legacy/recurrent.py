"""One layer of an LSTM or a GRU, with time first. Each step's states and gates are returned."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Gradient

_MODULE_FLAGS = (
    "bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, "
    "bool batch_first"
)
# These describe a whole `torch.nn` module, and the vendor's host code computes nothing from them.
_IGNORED = "has_biases num_layers dropout train bidirectional batch_first"
_EIGHT = f"({', '.join(['Tensor'] * 8)})"
_LSTM = (
    f"Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c, {_MODULE_FLAGS}, "
    f"bool flag_seq, bool direction) -> {_EIGHT}"
)
_LSTM_GRADIENT = Gradient(outputs=[0, 1, 2])


def _state(name: str, state: Tensor, batch: int, hidden: int) -> Tensor:
    checks.require_shape(name, state, (1, batch, hidden), (batch, hidden))
    return wide(state).reshape(batch, hidden)


def _sizes(x: Tensor) -> torch.Size:
    checks.require_rank("input", x, 3)
    checks.require(x.shape[0] > 0, "input has no time steps.")
    return x.shape


def _stack(steps: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(torch.stack(values).to(dtype) for values in zip(*steps, strict=True))


def _lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    """The new h and c, then the gates as they are returned: i, j, f, o and tanh(c)."""
    i, f, j, o = gates.chunk(4, dim=-1)
    i, f, j, o = i.sigmoid(), f.sigmoid(), j.tanh(), o.sigmoid()
    c = f * c + i * j
    squashed = c.tanh()
    return o * squashed, c, i, j, f, o, squashed


def _live_steps(seq_mask: Tensor, steps: int, batch: int, hidden: int) -> Tensor:
    if seq_mask.is_floating_point():
        checks.require_shape("seq_mask", seq_mask, (steps, batch, hidden))
        return seq_mask != 0
    checks.require_shape("seq_mask", seq_mask, (batch,))
    return torch.arange(steps, device=seq_mask.device)[:, None, None] < seq_mask[:, None]


@operator(
    f"npu_lstm_data(Tensor input, Tensor batch_sizes, {_LSTM}",
    ALL_CHIPS,
    gradient=_LSTM_GRADIENT,
    host_arguments=["batch_sizes"],
    no_effect=_IGNORED,
)
@operator(f"npu_lstm(Tensor input, {_LSTM}", ALL_CHIPS, gradient=_LSTM_GRADIENT, no_effect=_IGNORED)
def lstm(
    x: Tensor, *, weight: Tensor, bias: Tensor, seq_mask: Tensor, h: Tensor, c: Tensor,
    flag_seq: bool, direction: bool, batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """One LSTM layer, with time first. `npu_lstm_data` takes a packed sequence, once padded.

        i, f, j, o = (cat([input[t], h], -1) @ weight + bias).chunk(4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(j)
        y = h = sigmoid(o) * tanh(c)

    Args:
        input: (steps, batch, features). Floating tensors are float16 or float32.
        batch_sizes: an entry for each step. Only its shape counts, since `seq_mask` says the same.
        weight, bias: (features + hidden, 4 * hidden) and (4 * hidden,).
        seq_mask: each sequence's length, or a floating (steps, batch, hidden) mask.
        h, c: the first states, (batch, hidden) or (1, batch, hidden).
        flag_seq: whether to use `seq_mask`.
        direction: True runs from the last step to the first.

    Returns:
        y, h, c, the activated i, j, f and o, and tanh(c), each as (steps, batch, hidden).

    Differences: that a finished sequence keeps its states is a guess; its y is 0. The chip uses the
    gradients of h and c only at the last step. Here those of every step are used.

    Evidence: op-plugin's torch_npu-npu_lstm.md (beta) and LstmKernelNpu.cpp.
    """
    steps, batch, features = _sizes(x)
    checks.require_shape("batch_sizes", batch_sizes, (steps,))
    checks.require_rank("bias", bias, 1)
    hidden = bias.shape[0] // 4
    checks.require_shape("bias", bias, (4 * hidden,))
    checks.require_shape("weight", weight, (features + hidden, 4 * hidden))
    checks.limit_dtype(checks.OLDER_FLOATS, input=x, weight=weight, bias=bias, h=h, c=c)
    h, c = _state("h", h, batch, hidden), _state("c", c, batch, hidden)
    live = _live_steps(seq_mask, steps, batch, hidden) if flag_seq else None
    from_input, from_state = wide(weight).split([features, hidden])
    inputs = (wide(x) @ from_input + bias).unbind()

    results = []
    for t in reversed(range(steps)) if direction else range(steps):
        y, new_c, *gates = _lstm_step(inputs[t] + h @ from_state, c)
        if live is None:
            h, c = y, new_c
        else:
            h, c, y = y.where(live[t], h), new_c.where(live[t], c), y * live[t]
        results.append((y, h, c, *gates))
    return _stack(results[::-1] if direction else results, x.dtype)


@operator(
    "npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor? b_ih=None, "
    f"Tensor? b_hh=None) -> {_EIGHT}",
    ALL_CHIPS,
    gradient=_LSTM_GRADIENT,
)
def lstm_cell(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """One step of `npu_lstm`, with separate weights for the input and the state.

        i, f, j, o = (input @ w_ih + b_ih + h @ w_hh + b_hh).chunk(4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(j)
        y = h = sigmoid(o) * tanh(c)

    Args:
        input: (batch, features). It, the weights and the states are float16 or float32.
        w_ih, w_hh: (features, 4 * hidden) and (hidden, 4 * hidden).
        h, c: (batch, hidden).
        b_ih, b_hh: (4 * hidden,).

    Returns:
        y, h, c, the activated i, j, f and o, and tanh(c). h and c are (batch, hidden), and the
        others (1, batch, hidden).

    Evidence: op-plugin's LstmCellKernelNpu.cpp.
    """
    checks.require_rank("input", x, 2)
    checks.require_rank("w_hh", w_hh, 2)
    (batch, features), hidden = x.shape, w_hh.shape[0]
    checks.require_shape("w_ih", w_ih, (features, 4 * hidden))
    checks.require_shape("w_hh", w_hh, (hidden, 4 * hidden))
    checks.limit_dtype(checks.OLDER_FLOATS, input=x, w_ih=w_ih, w_hh=w_hh, h=h, c=c)
    gates = wide(x) @ wide(w_ih) + _state("h", h, batch, hidden) @ wide(w_hh)
    for name, bias in ("b_ih", b_ih), ("b_hh", b_hh):
        checks.require_shape(name, bias, (4 * hidden,))
        gates = gates if bias is None else gates + bias
    h, c, *rest = _lstm_step(gates, _state("c", c, batch, hidden))
    return tuple(t.to(x.dtype) for t in (h[None], h, c, *(gate[None] for gate in rest)))


@operator(
    "npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, "
    f"Tensor bias_input, Tensor bias_hidden, Tensor seq_length, {_MODULE_FLAGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    gradient=Gradient(outputs=[0, 1]),
    no_effect=f"seq_length {_IGNORED}",
)
def gru(
    x: Tensor, h: Tensor, w_input: Tensor, w_hidden: Tensor, b_input: Tensor, b_hidden: Tensor
) -> tuple[Tensor, ...]:
    """One GRU layer, with time first.

        rx, zx, nx = (input[t] @ weight_input + bias_input).chunk(3, -1)
        rh, zh, nh = (h @ weight_hidden + bias_hidden).chunk(3, -1)
        r, z = sigmoid(rx + rh), sigmoid(zx + zh)
        n = tanh(nx + r * nh)
        y = h = (1 - z) * n + z * h

    Args:
        input: (steps, batch, features). Floating tensors are float16 or float32.
        hx: the first state, (batch, hidden) or (1, batch, hidden).
        weight_input, weight_hidden: (features, 3 * hidden) and (hidden, 3 * hidden).
        bias_input, bias_hidden: (3 * hidden,).

    Returns:
        y, h, z, r, n and nh, each as (steps, batch, hidden) in the dtype of `bias_input`.

    Differences: the chip uses the gradient of h only at the last step. Here every step's counts.

    Evidence: op-plugin's torch_npu-npu_gru.md (beta) and GruKernelNpu.cpp.
    """
    _steps, batch, features = _sizes(x)
    checks.require_rank("weight_hidden", w_hidden, 2)
    hidden = w_hidden.shape[0]
    checks.require_shape("weight_input", w_input, (features, 3 * hidden))
    checks.require_shape("weight_hidden", w_hidden, (hidden, 3 * hidden))
    checks.require_shapes((3 * hidden,), bias_input=b_input, bias_hidden=b_hidden)
    checks.limit_dtype(
        checks.OLDER_FLOATS, input=x, hx=h, weight_input=w_input, weight_hidden=w_hidden
    )
    checks.limit_dtype(checks.OLDER_FLOATS, bias_input=b_input, bias_hidden=b_hidden)
    h, w_hidden, b_hidden = _state("hx", h, batch, hidden), wide(w_hidden), wide(b_hidden)

    results = []
    for step in (wide(x) @ wide(w_input) + b_input).unbind():
        reset_x, update_x, new_x = step.chunk(3, dim=-1)
        reset_h, update_h, new_h = (h @ w_hidden + b_hidden).chunk(3, dim=-1)
        reset, update = (reset_x + reset_h).sigmoid(), (update_x + update_h).sigmoid()
        new = (new_x + reset * new_h).tanh()
        h = new + update * (h - new)
        results.append((h, h, update, reset, new, new_h))
    return _stack(results, b_input.dtype)
