"""Send blocks of sensor readings to one node, verify the results, and print which nodes ran the tasks."""

import lzma
import random
import time
from collections import Counter

import hwctl

BLOCK_COUNT = 100
BLOCKS_PER_S = 25


def generate_readings() -> bytes:
    return "\n".join(f"{sensor_index},{random.gauss(20, 2):.2f}" for sensor_index in range(8000)).encode()


with hwctl.Client("deploy/client/client.toml", node="north") as client:
    submissions = []
    for _ in range(BLOCK_COUNT):
        block = generate_readings()
        submissions.append((block, client.submit("compress", block)))
        time.sleep(random.expovariate(BLOCKS_PER_S))

counts_by_node = Counter[str]()
for block, future in submissions:
    result = future.result()  # Raises an hwctl.TaskError if the task failed.
    assert lzma.decompress(result["packed"]) == block
    counts_by_node[result["node"]] += 1
for node, count in counts_by_node.most_common():
    print(f"{count} blocks ran on {node}")
