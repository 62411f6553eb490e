"""The same jobs, written for each contender."""
