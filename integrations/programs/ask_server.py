"""Starts a server on loopback, and saves its answers: ask_server.py MODEL PORT COMMAND..."""

import json
import subprocess
import sys
import time
from pathlib import Path

import openai

model, port, *command = sys.argv[1:]
server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", port])
try:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    while True:
        try:
            client.models.list()
            break
        except openai.APIConnectionError:
            if server.poll() is not None:
                sys.exit("The server has ended.")
            time.sleep(1)

    greedy = {"model": model, "temperature": 0, "max_tokens": 12}
    extra = {"return_token_ids": True, "ignore_eos": True}
    prompts = json.loads(Path(model, "references.json").read_text())["prompts"]
    completion = client.completions.create(prompt=prompts, extra_body=extra, **greedy)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.chat.completions.create(messages=question, stream=True, **greedy)
    results = {
        "completions": [{"tokens": choice.token_ids} for choice in completion.choices],
        "chat": "".join(chunk.choices[0].delta.content or "" for chunk in stream),
    }
    Path("results.json").write_text(json.dumps(results))
finally:
    server.terminate()
    server.wait()
