"""SGLang, as published, against transformers in float32 on the CPU."""

import json
import sys

import pytest

from integrations.jobs import PROGRAMS, run
from integrations.serving import (
    SMOL,
    TOKENS,
    assert_same_tokens,
    clear_cut,
    load,
    nucleus,
    small_host,  # noqa: F401
)

VARIABLES = {"DO_NOT_TRACK": "1", "SGLANG_HOST_IP": "127.0.0.1"}
# The longest prompt takes two steps.
OPTIONS = {
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "context_length": 256,
    "max_running_requests": 4,
    "chunked_prefill_size": 128,
    "log_level": "info",
}
MODES = {
    "eager": {"disable_cuda_graph": True},
    "graphs": {},
    "tensor-parallel": {"tp_size": 2},
    "ascend-sampler": {"sampling_backend": "ascend"},
    "barrier": {},
}
CASES = [
    ("qwen3", "eager"),
    ("qwen3", "graphs"),
    ("qwen3", "graphs+tensor-parallel+barrier"),
    (SMOL, "graphs+ascend-sampler+barrier"),
]


def is_known_race(finding, modes):
    """Both are true findings, and the second depends on when the requests arrive."""
    if "on the default stream" in finding["message"]:
        # Nothing waits for the start-up to clear the buffers, unless a capture does.
        return "eager" in modes
    # The scheduler rewrites its table of slots while the last step may be reading it.
    return "barrier" not in modes and finding["file"].endswith("mem_cache/memory_pool.py")


@pytest.mark.parametrize(("name", "modes"), CASES, ids=lambda part: part.split("/")[-1])
def test_generation(tmp_path, name, modes):
    model, expected = load(name)
    prompts, greedy = expected["prompts"], {"temperature": 0, "max_new_tokens": TOKENS}
    scores = expected["greedy"][0]["scores"][0]
    sampling = clear_cut(scores)
    admitted = nucleus(scores, **sampling)
    if "ascend-sampler" not in modes:  # the default one measures top-p before top-k
        sampling = {"top_k": len(admitted)}
    options = {key: value for mode in modes.split("+") for key, value in MODES[mode].items()}
    requests = [
        {"prompts": prompts, "sampling": greedy},
        {"prompts": prompts, "sampling": greedy},
        {"prompts": prompts[:1] * 24, "sampling": sampling | {"max_new_tokens": 1}},
    ]
    (tmp_path / "requests.json").write_text(json.dumps(requests))
    (tmp_path / "options.json").write_text(json.dumps(OPTIONS | options))
    job = run(
        "server",
        tmp_path,
        f"{sys.executable} -m torch_npu.emulator check --ignore stream --json report.json "
        f"{PROGRAMS}/serve_sglang.py {model}",
        NPU_EMULATOR_DEVICES=str(options.get("tp_size", 1)),
        SGLANG_ENABLE_WAR_BARRIER=str("barrier" in modes),
        **VARIABLES,
    )
    (first, again, sampled), report = job.read("results.json"), job.read("report.json")
    print("stand-ins:", *report["stand_ins"])
    print("races:", *(f"{race['file']}:{race['line']}" for race in report["silenced"]))
    assert report["findings"] == []
    assert [race for race in report["silenced"] if not is_known_race(race, modes)] == []
    assert_same_tokens(first, expected["greedy"])
    assert_same_tokens(again, expected["greedy"])
    assert (first[-1]["cached"], again[-1]["cached"]) == (0, 128)
    drawn = {result["tokens"][0] for result in sampled}
    assert len(drawn) > 1 and drawn <= admitted


def test_the_server_answers_an_openai_client(tmp_path):
    model, expected = load(SMOL)
    options = "--dtype float16 --context-length 256 --max-running-requests 4"
    server = f"sglang serve --model-path {model} {options}"
    command = f"python {PROGRAMS}/ask_server.py {model} $PORT {server}"
    results = run("server", tmp_path, command, **VARIABLES).read("results.json")
    print(results["chat"])
    assert_same_tokens(results["completions"], expected["greedy"])
    assert "Paris" in results["chat"]
