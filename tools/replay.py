"""Shows that a refactor changes no operator's result. CONTRIBUTING.md has the recipe.

    python tools/replay.py record FOLDER [PYTEST ARGS]   keep each call that the tests make
    python tools/replay.py expect FOLDER                 keep what each call gives, or its error
    python tools/replay.py verify FOLDER [--only REGEX]  run them again, and list the differences

A call runs on the chip that it was recorded on, with its gradients. The folder is scratch: it holds
pickles, and is good for this machine only.
"""

import argparse
import collections
import contextlib
import functools
import hashlib
import io
import os
import re
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu
from torch_npu._chips.catalogue import CHIPS
from torch_npu._chips.settings import settings
from torch_npu.emulator.testing import assert_close

FOLDER_VARIABLE = "REPLAY_FOLDER"
MOST_ELEMENTS = 1 << 23
# Watching ATen's operators changes how PyTorch dispatches, so only their own tests are watched.
ATEN_TESTS = re.compile(r"tests/(ops/)?(aten|kernels|formats)/(?!test_opinfo|test_modules)")
MOST_ATEN_CALLS = 40  # of one operator in one test
_busy = threading.local()


def frozen(tensor: Tensor) -> dict[str, Any]:
    """Values, strides, device and format. Overlapping elements are written out."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.numel() > MOST_ELEMENTS:
        raise TypeError("not a plain tensor of a size worth keeping")
    on_npu = tensor.device.type == "npu"
    return {
        "values": tensor.detach().cpu().clone(),
        "device": str(tensor.device),
        "format": int(torch_npu.get_npu_format(tensor)) if on_npu else 2,
        "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),
    }


def thawed(record: dict[str, Any]) -> Tensor:
    tensor = record["values"].to(record["device"], copy=True)
    if record["format"] not in (0, 2, 30):
        tensor = torch_npu.npu_format_cast(tensor, record["format"])
    return tensor.requires_grad_(record["requires_grad"])


def keep(name: str, args: Any, kwargs: Any) -> None:
    if getattr(_busy, "keeping", False) or torch.compiler.is_compiling():
        return
    _busy.keeping = True
    # Fake, sparse and captured tensors have no values to read.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        leaves, tree = pytree.tree_flatten((list(args), dict(kwargs)))
        distinct = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        places = {id(tensor): slice(i) for i, tensor in enumerate(distinct)}
        arguments = pytree.tree_unflatten([places.get(id(leaf), leaf) for leaf in leaves], tree)
        file = io.BytesIO()
        torch.save((name, arguments, [frozen(tensor) for tensor in distinct]), file)
        chip = next(name for name, chip in CHIPS.items() if chip == settings().chip)
        digest = hashlib.sha256(file.getvalue()).hexdigest()[:16]
        path = Path(os.environ[FOLDER_VARIABLE], chip, f"{name}-{digest}.call")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.getvalue())
    _busy.keeping = False


class AtenCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[Any] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[op] += 1
        computes = op.namespace == "aten" and not (op.is_view or "empty" in op.name())
        tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        on_npu = tensors and all(tensor.device.type == "npu" for tensor in tensors)
        if computes and on_npu and self.counts[op] <= MOST_ATEN_CALLS:
            keep(str(op), args, kwargs or {})
        return op(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def recording(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """This file is also the pytest plugin."""

    def watched(call: Any) -> Any:
        def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if str(op).startswith(("npu.", "atb.")) and "empty" not in str(op):
                keep(str(op), args, kwargs)
            return call(op, *args, **kwargs)

        return run

    for kind in (torch._ops.OpOverloadPacket, torch._ops.OpOverload):
        monkeypatch.setattr(kind, "__call__", watched(kind.__call__))
    with AtenCalls() if ATEN_TESTS.match(request.node.nodeid) else contextlib.nullcontext():
        yield


def outcome(path: Path) -> dict[str, Any]:
    """Results, arguments after the call and gradients, by name; or the error."""
    name, arguments, records = torch.load(path, weights_only=False)
    torch.manual_seed(0)
    try:
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)  # a test may have made it
        tensors = [thawed(record) for record in records]
        versions = [tensor._version for tensor in tensors]
        args, kwargs = pytree.tree_map_only(slice, lambda place: tensors[place.stop], arguments)
        results = pytree.tree_leaves(op(*args, **kwargs))
        found = {f"result {i}": result for i, result in enumerate(results)}
        found |= {
            f"argument {i}": tensor
            for i, tensor in enumerate(tensors)
            if tensor._version > versions[i] or not name.startswith("aten.")
        }
        outputs = [result for result in results if getattr(result, "requires_grad", False)]
        if outputs:
            seeds = [torch.randn(result.shape).to(result) for result in outputs]
            inputs = [tensor for tensor in tensors if tensor.requires_grad]
            grads = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
            found |= {f"gradient {i}": grad for i, grad in enumerate(grads)}
        return pytree.tree_map_only(Tensor, comparable, found)
    except Exception as error:
        kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
        return {"error": f"{kind.__name__}: {str(error).splitlines()[:1]}"}


def comparable(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return dense.clone(memory_format=torch.contiguous_format)


def bits(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def difference(new: dict[str, Any], old: dict[str, Any]) -> tuple[str, str]:
    """The verdict (same, close or DIFFERS), and the first difference."""
    if new.keys() != old.keys() or new.get("error") != old.get("error"):
        return "DIFFERS", f"gave {old.get('error', 'results')}, gives {new.get('error', 'results')}"
    verdict = "same"
    for key, was in old.items():
        now = new[key]
        if not (isinstance(was, Tensor) and isinstance(now, Tensor)):
            if repr(now) != repr(was):
                return "DIFFERS", f"{key} was {was!r:.60}, is {now!r:.60}"
        elif (now.shape, now.dtype) != (was.shape, was.dtype):
            return "DIFFERS", f"{key} was {was.dtype} {was.shape}, is {now.dtype} {now.shape}"
        elif was.numel() and not torch.equal(bits(now), bits(was)):
            verdict = "close"
            try:  # the order of a sum may have changed
                assert_close(now, was, terms=max(was.shape, default=1))
            except AssertionError as error:
                return "DIFFERS", f"{key}: {' '.join(str(error).split()):.160}"
    return verdict, ""


def run(action: str, folder: Path, only: str) -> int:
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for call in sorted(path for path in folder.glob("*.call") if re.search(only, path.name)):
        expected = call.with_suffix(".expected")
        if action == "expect":
            first = outcome(call)
            repeats = difference(outcome(call), first)[0] == "same"  # or it is uninitialised
            verdict = "kept" if repeats else "unrepeatable"
            if repeats:
                torch.save(first, expected)
        elif expected.exists():
            verdict, detail = difference(outcome(call), torch.load(expected, weights_only=False))
            if detail:
                print(f"{folder.name}/{call.stem}: {detail}")
        else:
            verdict = "not compared"
        counts[verdict] += 1
    print(f"{folder.name}: {dict(counts)}")
    return int("DIFFERS" in counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "expect", "verify"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for operators' names")
    options, rest = parser.parse_known_args()
    folder = options.folder.resolve()
    if options.action == "record":
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        variables = os.environ | {FOLDER_VARIABLE: str(folder), "PYTHONPATH": path}
        subprocess.run([sys.executable, "-m", "pytest", "-p", "replay", *rest], env=variables)
        return 0  # tests that count calls fail under the recorder
    if folder.name in CHIPS:
        return run(options.action, folder, options.only)
    return max(
        subprocess.call(
            [sys.executable, __file__, options.action, chip, "--only", options.only],
            env=os.environ | {"NPU_EMULATOR_CHIP": chip.name, "OMP_NUM_THREADS": "1"},
        )
        for chip in sorted(folder.iterdir())
    )


if __name__ == "__main__":
    sys.exit(main())
