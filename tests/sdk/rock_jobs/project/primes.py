"""The small project that each job uploads."""

import sys
import time
from pathlib import Path


def primes_below(limit):
    return [n for n in range(2, limit) if all(n % d for d in range(2, n))]


if __name__ == "__main__":
    # Long enough that an SDK which stops waiting at its first poll finds no result.
    time.sleep(1)
    Path("result.txt").write_text(f"{sum(primes_below(int(sys.argv[1])))}\n")
    print("written")
