"""Runs fresh random training loops beside one eager device, and prints those that differ.

python -m tools.fuzz_loops [MINUTES]
"""

import itertools
import random
import sys
import time
import warnings

from tests import ranks
from tests.random_loops import LOOPS
from tests.test_random_programs import compare_loop

MESHES = [(2,)] * 18 + [(3,), (2, 2)]
BACKENDS = ["spmd_eager"] * 19 + ["spmd"]  # Inductor takes a third of the time even so


def main(minutes="60"):
    warnings.simplefilter("ignore")  # about `example`, which is not meant for tests
    end, failures = time.monotonic() + 60 * float(minutes), 0
    for count in itertools.count(1):
        loop, shape, backend = LOOPS.example(), random.choice(MESHES), random.choice(BACKENDS)
        piece_length = random.choice([0, 0, 2, 5, 11])
        try:
            ranks.run(shape, compare_loop, loop=loop, backend=backend, piece_length=piece_length)
        except (AssertionError, EOFError) as error:
            failures += 1
            print(f"{loop} on {shape} with {backend}, in pieces of {piece_length}\n{error}\n", flush=True)
        if time.monotonic() > end:
            print(f"{failures} of {count} loops differ")
            return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
