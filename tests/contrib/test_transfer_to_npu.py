from processes import run_python

SCRIPT = """
import io, sys, torch, torch_npu
from torch import nn

for heavy in "torch._dynamo", "torch_npu.optim", "torch_npu.profiler", "torch_npu.contrib":
    assert heavy not in sys.modules, heavy
assert torch_npu.optim.NpuFusedAdamW and torch_npu.profiler.profile and torch_npu.contrib
from torch_npu.contrib import transfer_to_npu
assert not torch.npu.is_initialized() and "torch._dynamo" not in sys.modules

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
assert not eval("torch.cuda.is_available()", {"__name__": "accelerate.state", "torch": torch})
assert torch.cuda.get_device_name("cuda:0") == torch.npu.get_device_name()
second, x = torch.device("npu:1"), torch.ones(2).cuda()
assert x.is_cuda and x.is_npu and not x.cpu().is_cuda
with torch.device("cuda:1"):
    made = [torch.ones(2)]
with torch.cuda.device("cuda:1"):
    made += [x.cpu().cuda(), torch.cuda.FloatTensor([1.0])]
saved = io.BytesIO()
torch.save(x, saved)
saved.seek(0)
lazy = nn.LazyLinear(2).to("cuda:1").cuda(1)
made += [
    torch.zeros(2, device="cuda:1"), torch.arange(2, device=torch.device("cuda", 1)),
    torch.tensor([1], device=1), x.to(1), x.to("cuda:1"), x.cuda("cuda:1"),
    x.new_ones(1, device="cuda:1"), nn.Linear(2, 2, device="cuda:1").weight,
    torch.load(saved, map_location="cuda:1"), lazy(x.cuda(1)), torch.Generator("cuda:1"),
    torch.cuda.Stream("cuda:1"), torch.UntypedStorage(4, device="cuda:1"),
]
assert [item.device for item in made] == [second] * len(made)
assert isinstance(torch.default_generator, torch.Generator)
assert isinstance(torch.cuda.Event(), torch.Event)
assert torch.cuda.DoubleTensor([1.0]).dtype == torch.float32
assert torch.cuda.default_generators[0].device.type == "npu"
assert torch.cuda.CUDAGraph is torch.npu.NPUGraph

torch.save(x, name := FOLDER + "/cuda")
assert torch.load(name).is_npu, "a path that mentions cuda stays as it is"

model = nn.Linear(2, 2).cuda()
for context in torch.autocast("cuda"), torch.cuda.amp.autocast():
    with context:
        assert model(x).dtype == torch.float16
for scaler in torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler():
    assert scaler.scale(x).tolist() == [65536, 65536]
assert torch.jit.script(model) is model

with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    x.exp()
assert "aten::exp" in profile.key_averages().table()

dist = torch.distributed
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
assert dist.is_nccl_available() and dist.get_backend(dist.new_group([0], backend="nccl")) == "hccl"
assert dist.device_mesh.init_device_mesh("cuda", (1,)).device_type == "npu"
nn.parallel.DistributedDataParallel(model, device_ids=["cuda:0"])(x).sum().backward()
graph, gathered = torch.cuda.CUDAGraph(), torch.zeros(2, device="cuda")
with torch.cuda.graph(graph):
    dist.all_gather_into_tensor(gathered, x)
assert not gathered.any()
graph.replay()
assert gathered.all()
dist.destroy_process_group()

def work(x):
    return x + torch.ones(2, device="cuda") + x.cpu().to("cuda") * torch.cuda.is_available()

assert torch.compile(work, fullgraph=True)(x).tolist() == [3, 3]
"""


def test_a_cuda_script_reaches_the_npu(tmp_path):
    run_python(f"FOLDER = {str(tmp_path)!r}\n{SCRIPT}", TORCHINDUCTOR_COMPILE_THREADS=1)


def test_the_variable_has_the_same_effect():
    code = "import torch, torch_npu; print(torch.ones(1).cuda().device)"
    assert run_python(code, TORCH_TRANSFER_TO_NPU=1) == "npu:0\n"
