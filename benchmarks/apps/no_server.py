"""The model with no server, one row at a time: a JSON line of rows in, one of results out."""

import json
import sys
import time

import models

if __name__ == "__main__":
    model = models.load()
    for line in sys.stdin:
        rows = json.loads(line)
        start = time.perf_counter()
        answers = [model([row])[0] for row in rows]
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, [answer.tolist() for answer in answers]]), flush=True)
