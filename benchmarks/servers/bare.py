"""The model in a loop with no server. Answers each line of input (seconds) with its rate."""

import itertools
import os
import sys
import time
from pathlib import Path

import task

model, size = task.load(), int(os.environ["BATCH_SIZE"])
files = sorted(Path(os.environ["MODEL_DIR"]).with_name("requests").iterdir())
requests = [model.from_bytes(file.read_bytes()) for file in files]
if size > 1:
    predict, data = model.predict_batch, list(itertools.islice(itertools.cycle(requests), size))
else:
    predict, data = model.predict, requests[0]

for line in sys.stdin:
    answers, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < float(line) or not answers:
        predict(data)
        answers += size
    print(answers / elapsed, flush=True)
