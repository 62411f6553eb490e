"""Benchmarks. Each figure is a ratio, or a count, measured side by side in one run."""
