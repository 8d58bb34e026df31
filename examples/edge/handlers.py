"""An example handler: a function that takes one payload. Each worker process imports this file once."""

import lzma
import os


def compress(block: bytes, preset: int) -> dict[str, object]:
    return {"packed": lzma.compress(block, preset=preset), "node": os.environ["HWCTL_NODE"]}
