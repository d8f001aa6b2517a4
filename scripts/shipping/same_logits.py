"""Fails unless two outputs of scripts/plugin/logits.c agree as far as 8-bit activations allow.

same_logits.py EXPECTED ACTUAL
"""

import math
import sys
from array import array
from pathlib import Path

# As in the plugin's tests, which derive it.
TOLERANCE = 0.047


def rows(path: str) -> list["array[float]"]:
    data, found = Path(path).read_bytes(), []
    while data:
        end = 4 + 4 * int.from_bytes(data[:4], "little")
        found.append(array("f", data[4:end]))
        data = data[end:]
    return found


pairs = zip(rows(sys.argv[1]), rows(sys.argv[2]), strict=True)
errors = [math.dist(expected, actual) / math.hypot(*expected) for expected, actual in pairs]
print(f"{len(errors)} rows of logits, off by at most {max(errors):.2%}")
sys.exit(not all(error <= TOLERANCE for error in errors))
