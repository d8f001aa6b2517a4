"""Writes pictures and speech, and the models that read them. Needs espeak-ng.

media.py FOLDER             with whisper-tiny
media.py FOLDER --smolvlm   with SmolVLM-256M-Instruct as well
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import smolvlm
import whisper
from huggingface_hub import snapshot_download

SENTENCE = "Hello, this is a test. One, two, three, four, five."
SIDE = 256


def draw_disc(path: Path, colour: tuple[int, int, int]) -> None:
    """On white, as a PPM file."""
    y, x = np.indices((SIDE, SIDE)) - SIDE // 2
    pixels = np.where((np.hypot(x, y) < SIDE / 3)[..., None], colour, 255).astype(np.uint8)
    path.write_bytes(f"P6 {SIDE} {SIDE} 255\n".encode() + pixels.tobytes())


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--smolvlm", action="store_true")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    draw_disc(folder / "red.ppm", (220, 20, 20))
    draw_disc(folder / "blue.ppm", (20, 20, 220))
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / "speech.wav", SENTENCE], check=True)
    whisper.convert(download("openai/whisper-tiny"), folder / "whisper-tiny.bin")
    if arguments.smolvlm:
        checkpoint = download("HuggingFaceTB/SmolVLM-256M-Instruct")
        smolvlm.convert(checkpoint, folder / "smolvlm.gguf", folder / "smolvlm-mmproj.gguf")


if __name__ == "__main__":
    main()
