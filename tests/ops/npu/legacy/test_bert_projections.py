import torch
import torch.nn.functional as F

import torch_npu
from ops.harness import check
from ops.npu.legacy.test_bert_attention import BATCH, HEADS, TARGET, WIDTH, heads


def test_layernorm_and_projections():
    def forward(x, wq, wk, wv, gamma, beta, bq, bk, bv, *_):
        norm = F.layer_norm(x, [WIDTH], gamma, beta)
        projected = [heads(norm.mm(w) + b) for w, b in ((wq, bq), (wk, bk), (wv, bv))]
        return norm, *projected, x.mean(1), x.var(1, correction=0)

    def backward(dq, dk, dv, wq, wk, wv, x, dx):
        def project(x, *parameters):
            return x, *(x.mm(parameters[i]) + parameters[3 + i] for i in range(3))

        return torch.func.vjp(project, x, wq, wk, wv, *x.new_zeros(3, WIDTH))[1]((dx, dq, dk, dv))

    rows, kernels = (
        torch.randn(5, BATCH * TARGET, WIDTH).half(),
        torch.randn(3, WIDTH, WIDTH).half(),
    )
    args = rows[0], *kernels, *torch.randn(5, WIDTH).half(), TARGET, HEADS
    check(torch_npu.npu_fused_attention_layernorm_qkv_fwd, forward, *args, opcheck="static")
    args = *rows[:3], *kernels, *rows[3:]
    check(torch_npu.npu_fused_attention_qkv_grad, backward, *args, opcheck=True)


def test_layernorm_backward():
    def reference(grad, x, shape, _mean, _variance, gamma, beta):
        return torch.func.vjp(lambda x, *rest: F.layer_norm(x, shape, *rest), x, gamma, beta)[1](
            grad
        )

    grad, x = torch.randn(2, 5, WIDTH)
    args = grad, x, [WIDTH], x.mean(1), x.var(1, correction=0), *torch.randn(2, WIDTH)
    check(torch_npu.npu_layernorm_grad, reference, *args, opcheck=True)
