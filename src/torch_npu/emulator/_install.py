"""`npu-emulator install`: pip, for packages that require the vendor's `torch-npu`.

pip cannot leave out one dependency. So it is asked what the named packages require, installs what
remains of that, and then installs the packages themselves without their dependencies.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torch_npu.emulator._text import printable

# Each would overwrite a package that the emulator supplies or relies on.
VENDORS = ("torch-npu", "triton-ascend")
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:$|[\[(<>=!~;@])")


@dataclass
class Request:
    packages: list[str] = field(default_factory=list)
    editable: list[str] = field(default_factory=list)
    pip_options: list[str] = field(default_factory=list)

    def read(self, file: Path, parents: Sequence[Path] = ()) -> None:
        """Add the lines of a requirements file."""
        if file.resolve() in parents:
            raise ValueError(f"{file} includes itself.")
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        for line in re.sub(r"(^|\s)#.*|\\\n", "", text, flags=re.MULTILINE).splitlines():
            option = re.fullmatch(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)", line := line.strip())
            match option.groups() if option else None:
                case None if "--hash" in line:
                    raise ValueError(f"{file} has --hash options, which this command cannot keep.")
                case None:
                    self.packages += [line] if line else []
                case ("-r" | "--requirement", name):
                    self.read(file.parent / name, [*parents, file.resolve()])
                case ("-c" | "--constraint", name):
                    self.pip_options += ["-c", str(file.parent / name)]
                case ("-e" | "--editable", name):
                    self.editable.append(name)
                case _:
                    self.pip_options += shlex.split(line)


def install(request: Request, without: Collection[str]) -> int:
    left_out = {canonicalize_name(name) for name in (*VENDORS, *without)}
    named = [package for package in request.packages if not _is_left_out(package, left_out)]
    named += [word for folder in request.editable for word in ("--editable", folder)]
    if not named:
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        report, guard = Path(scratch, "report.json"), Path(scratch, "guard.txt")
        # No release has these versions, so pip stops before it would install one.
        pins = dict.fromkeys(VENDORS, "0+none") | {"torch-npu": metadata.version("torch_npu")}
        guard.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))

        def pip(*arguments: str) -> bool:
            command = [sys.executable, "-m", "pip", "install", "--constraint", str(guard)]
            return subprocess.run([*command, *request.pip_options, *arguments]).returncode == 0

        plan = ["--dry-run", "--quiet", "--ignore-installed", "--report", str(report)]
        if not pip("--no-deps", *plan, *named):
            return 1
        found = json.loads(report.read_bytes())["install"]
        wanted = [r for r in _requirements(found) if not _is_left_out(r, left_out)]
        if wanted and not pip("--no-warn-conflicts", *wanted):
            print(
                "npu-emulator: nothing was installed. If a dependency above requires "
                f"{' or '.join(VENDORS)} itself, name it in the command too.",
                file=sys.stderr,
            )
            return 1
        return 0 if pip("--no-deps", *named) else 1


def _is_left_out(requirement: str, left_out: Collection[str]) -> bool:
    """Say so, if it is. A wheel's file name starts with its package's."""
    is_wheel = requirement.endswith(".whl") and "@" not in requirement
    found = _NAME.match(Path(requirement).name.partition("-")[0] if is_wheel else requirement)
    if not found or canonicalize_name(found[1]) not in left_out:
        return False
    print(f"npu-emulator: leaving out {printable(requirement)}", flush=True)
    return True


def _requirements(found: Sequence[dict[str, Any]]) -> Iterator[str]:
    """What the packages in pip's report require of others, with the extras asked of them."""
    packages = {canonicalize_name(item["metadata"]["name"]): item for item in found}
    pending = [
        (name, extra)
        for name, item in packages.items()
        for extra in ("", *item.get("requested_extras", ()))
    ]
    for name, extra in pending:  # it grows
        for text in packages[name]["metadata"].get("requires_dist", ()):
            requirement = Requirement(text)
            marker, requirement.marker = requirement.marker, None
            if not (marker.evaluate({"extra": extra}) if marker else not extra):
                continue
            if (other := canonicalize_name(requirement.name)) not in packages:
                yield str(requirement)
            else:
                pending += [(other, e) for e in requirement.extras if (other, e) not in pending]
