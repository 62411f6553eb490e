"""Rules and values that do no I/O: states, the decision after an attempt, backoff, breakers and limits."""
