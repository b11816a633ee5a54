"""The small project that each job uploads."""

import sys
import time
from pathlib import Path


def primes_below(limit):
    return [n for n in range(2, limit) if all(n % d for d in range(2, n))]


if __name__ == "__main__":
    # It outlasts the first poll, so an SDK which stops waiting then finds no result.
    time.sleep(2.5)
    Path("result.txt").write_text(f"{sum(primes_below(int(sys.argv[1])))}\n")
    print("written")
