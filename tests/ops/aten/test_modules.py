"""Sweeps PyTorch's module database. FULL_SWEEP=1 runs every case."""

import copy

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map

from ops.aten import sweep
from ops.aten.exclusions import MODULES as EXCLUSIONS

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 8
CASES = {
    f"{info.formatted_name}-{mode}": (info, mode)
    for info in module_db
    for mode in ("training", "inference")
}


def move(value, device):
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return value._replace(data=sweep.copy_to(value.data, device)).to(device)
    return sweep.copy_to(value, device)


def run(module, call, device, mode):
    module = copy.deepcopy(module).to(device)
    args, kwargs = tree_map(
        lambda value: move(value, device),
        (call.args, call.kwargs),
        is_leaf=lambda value: isinstance(value, torch.nn.utils.rnn.PackedSequence),
    )
    if getattr(module, "_random_samples", None) is not None:  # the database makes these float64
        module._random_samples = module._random_samples.float()
    with torch.inference_mode(mode == "inference"):
        outputs = module(*args, **kwargs)
    if isinstance(outputs, tuple) and isinstance(outputs[0], torch.nn.utils.rnn.PackedSequence):
        outputs = outputs[0].data, outputs[1]
    gradients = sweep.gradients(outputs, (args, kwargs, list(module.parameters())))
    return outputs, gradients, list(module.buffers())


@pytest.mark.parametrize(("info", "mode"), list(sweep.cases(CASES, EXCLUSIONS, one_in=1)))
def test_module(info, mode):
    training = mode == "training"
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
    )
    for sample in sweep.spread([s for s in samples if s.forward_input], SAMPLES):
        recipe, call = sample.constructor_input, sample.forward_input
        module = info.module_cls(*recipe.args, **recipe.kwargs).train(training)
        if info.is_lazy:
            module(*call.args, **call.kwargs)
        rng_state = torch.get_rng_state()
        expected = run(module, call, "cpu", mode)
        repeatable = rng_state.equal(torch.get_rng_state())
        terms = max(t.numel() for t in sweep.tensors_in((call.args, call.kwargs, expected)))
        sweep.assert_same(run(module, call, "npu", mode), expected, repeatable, terms)
