"""One file for each suite of `bench/run`."""
