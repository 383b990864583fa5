"""Starts `npu-emulator`, and reads its JSON."""

import json
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "_npu_emulator_command"]


def document(path):
    return json.loads(path.read_text())


def rows(path):
    findings = document(path)["findings"]
    return [(f["kind"], f["op"], Path(f["file"]).name, f["line"], f["count"]) for f in findings]
