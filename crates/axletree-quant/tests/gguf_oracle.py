"""Converts each file in a folder with ggml's own `gguf` package.

`TYPE.blocks` is decoded to `TYPE.decoded`, and `TYPE.values` is encoded to `TYPE.encoded`.
`types.txt` gets a line for each type that the package decodes: name, id, block length, block bytes.
"""

import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants


def decodes(dtype: GGMLQuantizationType) -> bool:
    try:
        quants.dequantize(np.zeros(GGML_QUANT_SIZES[dtype][1], np.uint8), dtype)
    except NotImplementedError:
        return False
    return True


def main(folder: Path) -> None:
    np.seterr(all="ignore")
    for path in folder.glob("*.blocks"):
        values = quants.dequantize(np.fromfile(path, np.uint8), GGMLQuantizationType[path.stem])
        values.astype("<f4").tofile(path.with_suffix(".decoded"))
    for path in folder.glob("*.values"):
        blocks = quants.quantize(np.fromfile(path, "<f4"), GGMLQuantizationType[path.stem])
        blocks.tofile(path.with_suffix(".encoded"))
    lines = [
        f"{dtype.name} {dtype.value} {length} {size}\n"
        for dtype, (length, size) in GGML_QUANT_SIZES.items()
        if decodes(dtype)
    ]
    (folder / "types.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
