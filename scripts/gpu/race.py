"""The `peer` stage of scripts/gpu-check: ggml's own backend against our plugin in the same llama-bench, and against
`axletree bench`, on the same files. Each line that it prints is a verdict, a tab and a text."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import random_gguf
from random_gguf import Model

SECONDS_FOR_A_COMMAND = 75
BANDWIDTH_TARGET = 0.75


class Row(NamedTuple):
    prompt: int
    generated: int
    depth: int

    def __str__(self) -> str:
        return (f"pp{self.prompt}" if self.prompt else f"tg{self.generated}") + f" @ d{self.depth}" * bool(self.depth)


@dataclass(frozen=True)
class Race:
    name: str
    model: Model
    prompts: tuple[int, ...] = (8, 64, 2048)
    generated: int = 64
    depth: int = 0
    checks_logits: bool = False

    def rows(self) -> list[Row]:
        return [Row(0, self.generated, self.depth)] + [Row(prompt, 0, self.depth) for prompt in self.prompts]

    def shrunk(self) -> "Race":
        model = replace(self.model, layers=2, width=256, feed_forward=256, heads=2, kv_heads=1, vocabulary=256)
        model = replace(model, experts=min(model.experts, 4), experts_used=min(model.experts_used, 2))
        return replace(self, model=model, prompts=(2, 20), generated=2, depth=min(self.depth, 40))


LLAMA_8B = Model("Q4_K", layers=32, width=4096, feed_forward=14336, heads=32, kv_heads=8, vocabulary=128256)
# Qwen3-30B-A3B with a third of its layers.
EXPERTS = Model("Q4_K", 16, 2048, 768, heads=32, kv_heads=4, vocabulary=151936, experts=128, experts_used=8)
# Two layers of Llama 3.1 405B. Even in 8 bits, its longest rows overflow 48 KB of shared memory.
LONG_ROWS = Model("Q4_K", 2, 16384, 53248, heads=128, kv_heads=8, vocabulary=4096)
HEADLINE = Race("8B Q8_0", replace(LLAMA_8B, matrices="Q8_0"))
RACES = [
    HEADLINE,
    Race("experts", EXPERTS),
    Race("long rows", LONG_ROWS, checks_logits=True),
    Race("8B Q4_K_M", LLAMA_8B),
    Race("8B Q4_K_M", LLAMA_8B, prompts=(2048,), depth=16384),
]


def target(targets: str, race: Race, row: Row) -> float | None:
    """The least that our speed may be, over ggml's."""
    if targets == "hopper":
        return 1.15 if race.name == HEADLINE.name and row.generated else 0.9
    if targets == "vulkan":
        return 1.0 if row.generated else 0.8
    return None


def report(verdict: str, text: str) -> None:
    print(verdict, " ".join(text.split()), sep="\t", flush=True)


def judge(text: str, value: float, least: float | None) -> None:
    if least is None:
        report("", text)
    else:
        report("met" if value >= least else "MISSED", f"{text} (target {least:g})")


class Track:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.deadline = arguments, time.monotonic() + arguments.seconds
        device, binary = arguments.device, Path(arguments.binary).resolve()
        peer_device = arguments.peer_device or ("none" if device == "CPU" else device)
        plugin = {"GGML_BACKEND_PATH": str(binary.with_name("libggml-axletree.so")), "AXLETREE_PLUGIN_LOG": "1"}
        if device.lower().startswith("vulkan"):
            # The plugin offers a card once, and would rather drive it through these.
            plugin |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        llama_bench = [arguments.peer, "-fa", "1", "-ngl", "999", "-dev"]
        self.contestants: dict[str, tuple[list[str], dict[str, str]]] = {
            "ggml": ([*llama_bench, peer_device], {}),
            "plugin": ([*llama_bench, "Axletree" if device == "CPU" else f"Axletree-{device}"], plugin),
            "command": ([arguments.binary, "bench", "--strict", "--profile", "--device", device], {}),
        }

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def output(self, name: str, command: list[str], variables: dict[str, str]) -> str | None:
        """What a command prints, even if it then fails, which is reported."""
        if self.seconds_left() <= 0:
            report("FAILED", f"{name}: ran out of time")
            return None
        print("$", *(f"{key}={value}" for key, value in variables.items()), shlex.join(command), file=sys.stderr)
        inherited = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
        limit = min(SECONDS_FOR_A_COMMAND, self.seconds_left())
        try:
            run = subprocess.run(command, check=False, env=inherited | variables, capture_output=True, timeout=limit)
            printed, errors, failure = run.stdout, run.stderr, run.returncode and f"status {run.returncode}"
        except subprocess.TimeoutExpired as late:
            printed, errors, failure = late.stdout or b"", late.stderr or b"", "ran out of time"
        log = (printed + errors).decode(errors="replace")
        print(log, file=sys.stderr, flush=True)
        if failure:
            causes = [line for line in log.splitlines() if "error" in line.lower() or "FAILED" in line]
            report("FAILED", f"{name}: {failure}: {' '.join(causes[:3]) or log[-300:]}")
        # This would explain a slow row, though llama.cpp also asks about nodes that it never runs.
        for line in (line for line in log.splitlines() if " leaves " in line and "to the host" in line):
            report("", f"{name}: {line}")
        return printed.decode(errors="replace")

    def rates(self, contestant: str, race: Race, path: Path) -> dict[Row, float]:
        """Tokens a second. The median leaves out the run in which a graph is captured."""
        command, variables = self.contestants[contestant]
        flags = f"-p {','.join(map(str, race.prompts))} -n {race.generated} -d {race.depth} -b 2048 -ub 2048"
        flags += f" -r {1 if self.arguments.rehearse else 5} -o {'json' if contestant == 'command' else 'jsonl'}"
        printed = (
            self.output(f"{race.name}, {contestant}", [*command, "-m", str(path), *flags.split()], variables) or ""
        )
        if contestant == "command":
            results = json.loads(printed) if printed.rstrip().endswith("]") else []
        else:
            results = [json.loads(line) for line in printed.splitlines() if line.startswith("{") and line.endswith("}")]
        return {Row(r["n_prompt"], r["n_gen"], r["n_depth"]): statistics.median(r["samples_ts"]) for r in results}

    def run(self, race: Race, path: Path) -> None:
        arguments = self.arguments
        stock = self.rates("ggml", race, path)
        for contestant in ("plugin", "command"):
            rates = self.rates(contestant, race, path)
            for row in race.rows():
                name = f"{race.name} {row}, {contestant}"
                if row not in rates or row not in stock:
                    report("FAILED", f"{name}: not compared; ours {rates.get(row)}, ggml's {stock.get(row)}")
                    continue
                ratio = rates[row] / stock[row]
                text = f"{name}: {rates[row]:.1f} tokens/s, {ratio:.2f} of ggml's {stock[row]:.1f}"
                judge(text, ratio, target(arguments.targets, race, row))
                if race.name == HEADLINE.name and row.generated and arguments.bandwidth:
                    share = rates[row] * random_gguf.bytes_per_token(race.model) / arguments.bandwidth
                    least = BANDWIDTH_TARGET if arguments.targets == "hopper" else None
                    judge(f"{name}: {share:.2f} of the copy bandwidth", share, least)
        if race.checks_logits:
            command = [arguments.binary, "check", "--device", arguments.device, "-m", str(path)]
            if ": passed" in (printed := self.output(f"{race.name}, logits", command, {}) or ""):
                report("passed", f"{race.name}: {printed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--binary", "--peer", "--device"):
        parser.add_argument(name, required=True)
    parser.add_argument("--peer-device")
    parser.add_argument("--targets", choices=["hopper", "vulkan", "none"], default="none")
    parser.add_argument("--bandwidth", type=float, default=0, help="in bytes a second")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--rehearse", action="store_true")
    track, written = Track(parser.parse_args()), None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        for race in [race.shrunk() for race in RACES] if track.arguments.rehearse else RACES:
            if track.seconds_left() <= 0:
                report("FAILED", f"{race.name}: ran out of time")
                continue
            try:
                if written != race.model:
                    written = None
                    random_gguf.write(path, race.model)
                written = race.model
                track.run(race, path)
            except OSError as error:
                report("FAILED", f"{race.name}: {error}; the files need 9 GB in TMPDIR")


if __name__ == "__main__":
    main()
