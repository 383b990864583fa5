"""An ordinary SGLang program. It serves a model with options.json, and answers requests.json."""

import json
import sys
from pathlib import Path

import sglang

if __name__ == "__main__":
    engine = sglang.Engine(model_path=sys.argv[1], **json.loads(Path("options.json").read_text()))
    try:
        rounds = []
        for request in json.loads(Path("requests.json").read_text()):
            sampling = request["sampling"] | {"ignore_eos": True}
            results = engine.generate(input_ids=request["prompts"], sampling_params=sampling)
            rounds.append(
                [
                    {"tokens": r["output_ids"], "cached": r["meta_info"]["cached_tokens"]}
                    for r in results
                ]
            )
        Path("results.json").write_text(json.dumps(rounds))
    finally:
        engine.shutdown()
