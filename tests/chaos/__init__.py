"""Jobs run through random kills, and judged by a record that they keep themselves. See docs/guarantees.md."""
