"""`npu-smi info`, for the emulated cards, in the layouts that scripts parse.

The layouts follow public logs. What only hardware has, such as power and temperature, is "NA".
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch_npu._chips import usage
from torch_npu._chips.catalogue import Family
from torch_npu._chips.settings import settings

DRIVER_VERSION = "25.5.1"
DRIVER_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")


class Device(NamedTuple):
    """An A3's card has two chips, and the others' have one."""

    id: int
    card: int
    chip: int
    uses: list[usage.Use]

    @property
    def used(self) -> int:
        return sum(use.nbytes for use in self.uses) >> 20

    @property
    def bus(self) -> str:
        """In a PCI domain that no real device has: vllm-ascend retunes the interrupts there."""
        return f"FFFF:{self.id + 1:02X}:00.0"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if real := _real_tool():
        os.execv(real, [real, *arguments])
    parser = argparse.ArgumentParser(
        prog="npu-smi", description="torch-npu-emulator's stand-in: it shows the emulated cards."
    )
    parser.add_argument("-v", action="version", version=f"npu-smi version: {DRIVER_VERSION}")
    parser.add_argument("command", choices=["info"])
    view = parser.add_mutually_exclusive_group()
    view.add_argument("-l", action="store_true", help="list the cards")
    view.add_argument("-m", action="store_true", help="map cards and chips to device ids")
    view.add_argument("-t", choices=[*_TOPICS, "board", "topo"], help="show one topic")
    parser.add_argument("-i", type=int, metavar="CARD", help="the card that a topic is about")
    parser.add_argument("-c", type=int, metavar="CHIP", help="one chip of that card")
    options = parser.parse_args(arguments)
    try:
        print("\n".join(_view(options, _devices())))
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    return 0


def _real_tool() -> str | None:
    for folder in (*os.get_exec_path(), *DRIVER_FOLDERS):
        tool = Path(folder, "npu-smi")
        if os.path.isfile(tool) and os.access(tool, os.X_OK):
            with tool.open("rb") as file:
                start = file.read(4096)
            # A version manager's shim is a script too, and would lead back here.
            if start.startswith(b"\x7fELF"):
                return str(tool)
    return None


def _devices() -> list[Device]:
    chips, uses = 2 if settings().chip.family is Family.A3 else 1, usage.current()
    return [
        Device(i, *divmod(i, chips), [use for use in uses if use.device == i])
        for i in range(settings().devices)
    ]


def _view(options: argparse.Namespace, devices: list[Device]) -> Iterator[str]:
    cards = {d.card: [other for other in devices if other.card == d.card] for d in devices}
    if options.t in (None, "topo"):
        if options.t is None and (options.i, options.c) != (None, None):
            raise ValueError("-i and -c need a topic, given with -t")
        if options.l or options.m:
            return _list(cards) if options.l else _mapping(devices)
        return _topology(devices) if options.t else _overview(cards)
    if options.i not in cards:
        raise ValueError(f"-t {options.t} needs -i with a card's id, one of {list(cards)}")
    chips = cards[options.i]
    if options.c is not None and options.c not in range(len(chips)):
        raise ValueError(f"card {options.i} has no chip {options.c}")
    return _topic(options.t, chips, options.c)


def _fields(fields: dict[str, Any]) -> Iterator[str]:
    return (f"\t{name:<31}: {value}" for name, value in fields.items())


def _model() -> str:
    """As the tool names the chip: 910B3, 310P3, or Ascend910 for every A3."""
    name = settings().chip.name
    return name.partition("_")[0] if "_" in name else name.removeprefix("Ascend")


def _list(cards: dict[int, list[Device]]) -> Iterator[str]:
    yield from _fields({"Total Count": len(cards)})
    for card, chips in cards.items():
        yield from ["", *_fields({"NPU ID": card, "Chip Count": len(chips)})]


def _mapping(devices: list[Device]) -> Iterator[str]:
    name = _model() if _model().startswith("Ascend") else f"Ascend {_model()}"
    rows = [(d.card, d.chip, d.id, name) for d in devices]
    for row in [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"), *rows]:
        yield "\t" + "".join(f"{cell:<31}" for cell in row).rstrip()


def _topology(devices: list[Device]) -> Iterator[str]:
    link = "PHB" if settings().chip.family is Family.INFERENCE else "HCCS"
    cores = f"0-{(os.cpu_count() or 1) - 1}"
    names = [f"NPU{d.id}" for d in devices]
    rows = [[name, *("X" if other == name else link for other in names), cores] for name in names]
    for row in [["", *names, "CPU Affinity"], *rows]:
        yield "".join(f"{cell:<11}" for cell in row).rstrip()


def _topic(topic: str, chips: list[Device], chosen: int | None) -> Iterator[str]:
    first = chips[chosen or 0]
    yield from _fields({"NPU ID": first.card})
    if topic == "board" and chosen is None:
        versions = {"Software Version": DRIVER_VERSION, "Firmware Version": "NA"}
        product = {"Product Name": "torch-npu-emulator", **versions, "PCIe Bus Info": first.bus}
        yield from _fields({**product, "Chip Count": len(chips)})
    elif topic == "board":
        number = settings().chip.name.partition("_")[2]
        kind = {"NPU Name": number} if number else {"Chip Type": "Ascend"}
        yield from _fields({"Chip ID": chosen, **kind, "Chip Name": _model()})
        yield from _fields({"PCIe Bus Info": first.bus})
    else:
        yield from _fields({"Chip Count": len(chips)})
        for device in chips if chosen is None else [first]:
            yield from ["", *_TOPICS[topic](device), *_fields({"Chip ID": device.chip})]


def _memory_kind() -> str:
    return "DDR" if settings().chip.family is Family.INFERENCE else "HBM"


def _capacity(device: Device) -> Iterator[str]:
    return _fields({f"{_memory_kind()} Capacity(MB)": settings().memory >> 20})


def _rates(device: Device) -> Iterator[str]:
    rate = (100 * device.used << 20) // settings().memory
    yield from _capacity(device)
    yield from _fields({f"{_memory_kind()} Usage Rate(%)": rate, "Aicore Usage Rate(%)": 0})


def _processes(device: Device) -> Iterator[str]:
    for use in device.uses:
        process = f"Process id:{use.pid:<7} Process name:{_name(use):<17}"
        yield f"\t{process} Process memory(MB):{use.nbytes >> 20}"
    if not device.uses:
        yield "\tNo process in device."


def _name(use: usage.Use) -> str:
    """A process chooses its own name, which must not break the table or reach the terminal."""
    return re.sub(r"[^\w.:-]", "", use.name, flags=re.ASCII)


_TOPICS: dict[str, Callable[[Device], Iterator[str]]] = {
    "health": lambda device: _fields({"Health Status": "OK"}),
    "memory": _capacity,
    "usages": _rates,
    "proc-mem": _processes,
}


def _overview(cards: dict[int, list[Device]]) -> Iterator[str]:
    family, total = settings().chip.family, settings().memory >> 20
    hbm = "HBM-Usage(MB)" if _memory_kind() == "HBM" else ""
    id_title = {Family.A2: "", Family.A3: "Phy-ID", Family.INFERENCE: "Device"}[family]
    thin, thick = ("+" + "+".join(c * width for width in (27, 15, 52)) + "+" for c in "-=")

    def row(first: Any, second: Any, middle: Any, *others: Any) -> str:
        last = "".join(f"{cell:<{width}}" for cell, width in zip(others, (12, 18, 0), strict=True))
        return f"| {first:<5} {second:<20}| {middle:<14}| {last:<51}|"

    def process_row(card: Any, chip: Any, pid: Any, name: str, size: Any) -> str:
        return f"| {card:<7} {chip:<18}| {pid:<14}| {name:<25}| {size:<24}|"

    yield "+" + "-" * 96 + "+"
    yield f"| {f'npu-smi {DRIVER_VERSION:<25}Version: {DRIVER_VERSION} (emulated)':<95}|"
    yield thin
    yield row("NPU", "Name", "Health", "Power(W)", "Temp(C)", "Hugepages-Usage(page)")
    yield row("Chip", id_title, "Bus-Id", "AICore(%)", "Memory-Usage(MB)", hbm)
    yield thick
    for chips in cards.values():
        for device in chips:
            memory = f"{device.used:<5}/ {total}"
            columns = ("0    / 0", memory) if hbm else (memory, "")
            yield row(device.card, _model(), "OK", "NA", "NA", "0    / 0")
            yield row(device.chip, device.id if id_title else "", device.bus, 0, *columns)
            yield thick if device is chips[-1] else "+" + "-" * 96 + "+"
    yield thin
    yield process_row("NPU", "Chip", "Process id", "Process name", "Process memory(MB)")
    yield thick
    for card, chips in cards.items():
        uses = [(device, use) for device in chips for use in device.uses]
        for device, use in uses:
            yield process_row(card, device.chip, use.pid, _name(use), use.nbytes >> 20)
        if not uses:
            yield f"| {f'No running processes found in NPU {card}':<95}|"
        yield thick
