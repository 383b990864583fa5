"""The fused LSTM and GRU cells, which PyTorch's recurrent layers call on every accelerator.

A workspace holds what the backward needs, in the layout that CUDA's kernels use.
"""

import torch
from torch import Tensor

from torch_npu._ops.aten.kernels import in_float32
from torch_npu._ops.bridge import supply

_sigmoid_backward = torch.ops.aten.sigmoid_backward
_tanh_backward = torch.ops.aten.tanh_backward


def _biased_gates(
    count: int, state: Tensor, *pairs: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, ...]:
    if state.dim() != 2:
        raise RuntimeError(f"Expected a 2-D recurrent state, but got {tuple(state.shape)}.")
    shape = (state.shape[0], count * state.shape[1])
    for gates, bias in pairs:
        if gates.shape != shape:
            raise RuntimeError(f"Expected gates of shape {shape}, but got {tuple(gates.shape)}.")
        if bias is not None and bias.shape != shape[1:]:
            raise RuntimeError(f"Expected a bias of shape {shape[1:]}, got {tuple(bias.shape)}.")
    return tuple(gates if bias is None else gates + bias for gates, bias in pairs)


@in_float32
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = torch.add(*_biased_gates(4, cx, (input_gates, input_bias), (hidden_gates, hidden_bias)))
    keep, forget, cell, show = gates.tensor_split(4, 1)
    cy = torch.addcmul(forget.sigmoid_() * cx, keep.sigmoid_(), cell.tanh_())
    return show.sigmoid_() * cy.tanh(), cy, gates


@in_float32
def _lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    keep, forget, cell, show = workspace.tensor_split(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    squashed = cy.tanh()
    grad_state = _tanh_backward(grad_hy * show, squashed)
    if grad_cy is not None:
        grad_state += grad_cy
    parts = [
        _sigmoid_backward(grad_state * cell, keep),
        _sigmoid_backward(grad_state * cx, forget),
        _tanh_backward(grad_state * keep, cell),
        _sigmoid_backward(grad_hy * squashed, show),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, grad_state * forget, grad_gates.sum(0) if has_bias else None


@in_float32
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    both = _biased_gates(3, hx, (input_gates, input_bias), (hidden_gates, hidden_bias))
    inputs, hiddens = (gates.tensor_split(3, 1) for gates in both)
    reset = (inputs[0] + hiddens[0]).sigmoid_()
    update = (inputs[1] + hiddens[1]).sigmoid_()
    new = torch.addcmul(inputs[2], reset, hiddens[2]).tanh_()
    return torch.addcmul(new, update, hx - new), torch.cat([reset, update, new, hx, hiddens[2]], 1)


@in_float32
def _gru_cell_backward(
    grad_hy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    reset, update, new, hx, hidden_new = workspace.tensor_split(5, 1)
    grad_update = _sigmoid_backward(grad_hy * (hx - new), update)
    grad_new = _tanh_backward(grad_hy * (1 - update), new)
    grad_reset = _sigmoid_backward(grad_new * hidden_new, reset)
    grad_gates = [torch.cat([grad_reset, grad_update, g], 1) for g in (grad_new, grad_new * reset)]
    grad_biases = [grad.sum(0) if has_bias else None for grad in grad_gates]
    return *grad_gates, grad_hy * update, *grad_biases


def register() -> None:
    supply("_thnn_fused_lstm_cell", _lstm_cell)
    supply("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
    supply("_thnn_fused_gru_cell", _gru_cell)
    supply("_thnn_fused_gru_cell_backward", _gru_cell_backward)
