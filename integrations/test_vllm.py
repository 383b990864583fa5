"""vLLM with vllm-ascend, as published, against transformers in float32 on the CPU."""

import json
import re
import sys
from importlib.metadata import version

import pytest

from integrations.jobs import PROGRAMS, run
from integrations.serving import (
    SMOL,
    TIE,
    TOKENS,
    assert_same_tokens,
    clear_cut,
    load,
    nucleus,
    small_host,  # noqa: F401
)

VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
OLDER = version("vllm-ascend") == "0.23.0"
SLEEP_LEVELS = [1] if OLDER else [1, 2]  # the older worker has no `reload_weights`
# vllm-ascend serves these only in bfloat16, whose steps are eight times as long. W8A8 also rounds
# its activations to eight bits, which the reference does not.
BFLOAT16_TIES = {"deepseek": 8 * TIE, "w8a8": 16 * TIE}
# The longest prompt takes several steps, beside the others' decoding.
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}
EAGER = {"enforce_eager": True}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
# A true finding: vllm-ascend copies every request's length on a second stream, while a new
# request's is written on the first. It ignores that entry of the copy.
NGRAM_RACE = ("stream", "triton::_apply_write_kernel")
# Another, in the older release: masked lanes are used as positions in a load with no mask.
OLDER_MASKED_LANES = ("kernel-risk", "triton::split_qkv_rmsnorm_rope_kernel")
MODES = {
    "eager": EAGER,
    "graphs": {},
    "full-decode": {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
    "sleep": {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}},
    "ngram": {"speculative_config": NGRAM | {"prompt_lookup_max": 3}},
    "tensor-parallel": {"tensor_parallel_size": 2},
    "expert-parallel": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
# Starting takes most of the time, so each start-up has two modes.
CASES = [
    *(
        (name, modes)
        for name, parallel in [
            ("qwen3", "tensor-parallel"),
            ("qwen3-moe", "expert-parallel"),
            ("deepseek", "expert-parallel"),
            (SMOL, "tensor-parallel"),
        ]
        for modes in ("graphs+sleep", "full-decode+ngram", f"eager+{parallel}")
    ),
    ("qwen3-moe", "graphs+tensor-parallel"),
    ("w8a8", "graphs"),
]
if OLDER:  # it has two faults that stop a job, which the last test shows
    CASES = [
        (name, re.sub(r"\+ngram" if name in ("qwen3", SMOL) else r"\+(ngram|sleep)", "", modes))
        for name, modes in CASES
    ]


def serve(folder, model, requests, options, succeeds=True):
    """Run the requests in turn, under `check`."""
    (folder / "requests.json").write_text(json.dumps(requests))
    (folder / "options.json").write_text(json.dumps(OPTIONS | options))
    return run(
        "server",
        folder,
        f"{sys.executable} -m torch_npu.emulator check --json report.json "
        f"{PROGRAMS}/serve_offline.py {model}",
        succeeds=succeeds,
        NPU_EMULATOR_DEVICES=str(options.get("tensor_parallel_size", 1)),
        **VARIABLES,
    )


def gibibytes(pattern, job):
    """The first such figure in vLLM's log."""
    return float(re.search(pattern.replace("#", r"([\d.]+) GiB"), job.output)[1])


@pytest.mark.parametrize(("name", "modes"), CASES, ids=lambda part: part.split("/")[-1])
def test_generation(tmp_path, name, modes):
    model, expected = load(name)
    prompts, greedy = expected["prompts"], {"temperature": 0, "max_tokens": TOKENS}
    scores = expected["greedy"][0]["scores"][0]
    sampling = clear_cut(scores)
    # Eight-bit activations move the scores by more than the gaps between them, so this model's
    # draws are held against its own scores.
    first_token = {"max_tokens": 1, "logprobs": 8 if name == "w8a8" else None}
    requests = [
        {"prompts": prompts, "sampling": greedy},
        {"prompts": prompts, "sampling": greedy | {"repetition_penalty": 1.5}},
        {"prompts": prompts[:1] * 24, "sampling": sampling | first_token},
    ]
    options = {key: value for mode in modes.split("+") for key, value in MODES[mode].items()}
    if "sleep" in modes:
        requests += [requests[0] | {"sleep": level} for level in SLEEP_LEVELS]
    if name == SMOL and "parallel" in modes:
        options["tensor_parallel_size"] = 3  # it has nine heads
    tie = BFLOAT16_TIES.get(name, TIE)
    dtype = "bfloat16" if name in BFLOAT16_TIES else "float16"
    known = [NGRAM_RACE] if "ngram" in modes else []
    known += [OLDER_MASKED_LANES] if OLDER and name == "w8a8" else []
    job = serve(tmp_path, model, requests, options | {"dtype": dtype}, succeeds=not known)
    (plain, penalised, sampled, *woken), report = job.read("results.json"), job.read("report.json")
    print("stand-ins:", *report["stand_ins"])
    found = [(finding["kind"], finding["op"]) for finding in report["findings"]]
    assert found == known
    assert_same_tokens(plain, expected["greedy"], tie)
    assert_same_tokens(penalised, expected["penalised"], tie)
    assert (plain[-1]["cached"], penalised[-1]["cached"]) == (0, 128)
    drawn = {result["tokens"][0] for result in sampled}
    assert len(drawn) > 1 and drawn <= nucleus(sampled[0].get("scores", scores), **sampling)
    assert gibibytes("Available KV cache memory: #", job) > 50
    if "sleep" in modes:
        for level, results in zip(SLEEP_LEVELS, woken, strict=True):
            assert gibibytes(rf"Sleep mode \(level={level}\) freed #", job) > 50
            assert results == plain


def test_check_finds_a_head_size_that_the_chip_refuses(tmp_path):
    model, expected = load("qwen3")
    planted = {"dtype": "float16", "load_format": "dummy", "hf_overrides": {"head_dim": 1024}}
    requests = [{"prompts": expected["prompts"][:1], "sampling": {"max_tokens": 1}}]
    report = serve(tmp_path, model, requests, EAGER | planted, succeeds=False).read("report.json")
    print(*report["findings"], sep="\n")
    assert any(
        finding["op"].startswith("npu::npu_fused_infer_attention_score")
        and "head size" in finding["message"]
        and finding["library_file"].endswith("vllm_ascend/device/device_op.py")
        for finding in report["findings"]
    )


def test_check_finds_a_fault_inside_vllm_ascend(tmp_path):
    """Its MLA casts a prompt's queries to bfloat16, but not the keys of earlier chunks."""
    model, expected = load("deepseek")
    requests = [{"prompts": expected["prompts"], "sampling": {"max_tokens": 1}}]
    job = serve(tmp_path, model, requests, EAGER | {"dtype": "float16"}, succeeds=False)
    report = job.read("report.json")
    assert report["status"] == "stopped"
    assert any(
        finding["op"] == "npu::npu_fused_infer_attention_score"
        and (finding["library_file"] or finding["file"]).endswith("attention/mla_v1.py")
        for finding in report["findings"]
    )


def test_the_server_answers_an_openai_client(tmp_path):
    model, expected = load(SMOL)
    options = "--enforce-eager --dtype float16 --max-model-len 256 --max-num-seqs 4"
    command = f"python {PROGRAMS}/ask_server.py {model} $PORT vllm serve {model} {options}"
    results = run("server", tmp_path, command, **VARIABLES).read("results.json")
    print(results["chat"])
    assert_same_tokens(results["completions"], expected["greedy"])
    assert "Paris" in results["chat"]


if OLDER:

    @pytest.mark.parametrize(
        ("mode", "op", "words"),
        [
            ("ngram", "triton::rejection_greedy_sample_triton", "at offset -1"),
            # It transposes the experts' weights as it wakes, for a reload that level 1 lacks.
            ("sleep", "npu::npu_grouped_matmul", "weight has shape"),
        ],
        ids=["ngram", "sleep"],
    )
    def test_check_finds_the_older_releases_faults(tmp_path, mode, op, words):
        model, expected = load("qwen3-moe")
        request = {"prompts": expected["prompts"], "sampling": {"temperature": 0}}
        requests = [request | {"sleep": 1} if mode == "sleep" else request]
        options = EAGER | MODES[mode] | {"dtype": "float16"}
        report = serve(tmp_path, model, requests, options, succeeds=False).read("report.json")
        [finding] = report["findings"]
        assert (report["status"], finding["op"]) == ("stopped", op) and words in finding["message"]
