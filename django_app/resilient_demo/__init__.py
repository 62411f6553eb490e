"""A small shop whose orders go to a flaky ERP. Start with tasks.py."""
