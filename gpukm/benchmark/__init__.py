"""Timed and checked workloads, shared by `gpukm bench` and the benchmarks in bench/."""
