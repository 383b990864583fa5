"""An ordinary vLLM program. It serves a model with options.json, and answers requests.json."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def summary(result):
    output = result.outputs[0]
    found = {"tokens": output.token_ids, "cached": result.num_cached_tokens}
    if output.logprobs:
        found["scores"] = [(token, each.logprob) for token, each in output.logprobs[0].items()]
    return found


if __name__ == "__main__":
    llm = LLM(sys.argv[1], **json.loads(Path("options.json").read_text()))
    rounds = []
    for request in json.loads(Path("requests.json").read_text()):
        if "sleep" in request:
            llm.sleep(level=request["sleep"])
            llm.wake_up(tags=["weights"])
            if request["sleep"] == 2:  # which discards them
                llm.collective_rpc("reload_weights")
            llm.wake_up(tags=["kv_cache"])
        prompts = [{"prompt_token_ids": prompt} for prompt in request["prompts"]]
        sampling = SamplingParams(**request["sampling"], ignore_eos=True, detokenize=False)
        results = llm.generate(prompts, sampling, use_tqdm=False)
        rounds.append([summary(result) for result in results])
    Path("results.json").write_text(json.dumps(rounds))
