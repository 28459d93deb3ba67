"""What both sides of pretrained.py share."""

import json
import statistics
import sys
from time import perf_counter

STARTED = perf_counter()
ROWS, LENGTH, RANK, NEW_TOKENS = 4, 128, 8, 100
PROMPT = "Here is the story of the first printing press, in some detail. It"
TEXT = "/usr/share/games/fortunes/literature"


def step_times(step):
    step()
    first, times = perf_counter() - STARTED, []
    for _ in range(3):
        before = perf_counter()
        step()
        times.append(perf_counter() - before)
    return {"ms a step": 1e3 * statistics.median(times), "s to the first step's end": first}


def run(**works):
    """Take ENGINE WORK ARGUMENT... from the command line, and print the figures."""
    engine, work, *arguments = sys.argv[1:]
    print(json.dumps(works[work](engine, *arguments)))
