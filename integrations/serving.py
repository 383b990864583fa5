"""What the tests of servers share: the models, transformers' results, and the comparisons."""

import contextlib
import json
import math
import sys
import threading
from pathlib import Path

import psutil
import pytest

MODELS = Path(sys.prefix, "models")  # `make` puts them there
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST_GIB = 8
TOKENS = 12
TIE = 0.02  # of logits, whose steps in float16 are 0.016 from 16 on


def load(name):
    """A model's folder, and transformers' results."""
    return MODELS / name, json.loads((MODELS / name / "references.json").read_text())


@pytest.fixture(autouse=True)
def small_host():
    """The card has its default size. A job is ended if its processes outgrow a small host."""
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.5):
            with contextlib.suppress(psutil.NoSuchProcess):
                job = psutil.Process().children(recursive=True)
                peak = max(peak, sum(process.memory_info().rss for process in job) / 2**30)
                for process in job if peak > HOST_GIB else ():
                    process.kill()

    (watcher := threading.Thread(target=watch)).start()
    yield
    done.set()
    watcher.join()
    print(f"resident at the peak: {peak:.2f} GiB")
    assert peak <= HOST_GIB


def assert_same_tokens(results, references, tie=TIE):
    """After a tie the two go different ways, so the comparison ends there."""
    for result, reference in zip(results, references, strict=True):
        steps = zip(result["tokens"], reference["tokens"], reference["scores"], strict=True)
        for step, (ours, theirs, scores) in enumerate(steps):
            if ours != theirs:
                gap = dict(scores)[theirs] - dict(scores).get(ours, -math.inf)
                print(f"token {step} is {ours}, not {theirs}, at a gap of {gap:.4f}")
                assert gap <= tie
                break
        else:
            print(f"all {step + 1} tokens are equal")


def clear_cut(scores, top_k=6):
    """Options for sampling whose edge needs no tolerance.

    It is put where rounding is least able to move it: at the widest gap between two scores, with
    top-p half-way through the last token inside.
    """
    logits = [logit for _, logit in scores[:top_k]]
    size = max(range(2, top_k), key=lambda size: logits[size - 1] - logits[size])
    weights = [math.exp(logit) for logit in logits]
    return {"top_k": top_k, "top_p": (sum(weights[:size]) - weights[size - 1] / 2) / sum(weights)}


def nucleus(scores, top_k, top_p):
    """Exactly the tokens that sampling may give. Those with equal scores stand or fall together."""
    least = sorted((score for _, score in scores), reverse=True)[top_k - 1]
    weights = {token: math.exp(score) for token, score in scores if score >= least}
    edge = top_p * sum(weights.values())
    return {t for t, own in weights.items() if sum(w for w in weights.values() if w > own) < edge}
