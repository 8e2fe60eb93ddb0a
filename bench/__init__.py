"""Benchmarks and load tests. Most modules are commands, run as `python -m bench.NAME`.

docs/performance.md has their results.
"""
