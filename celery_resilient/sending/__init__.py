"""How jobs are sent: `delay`, `delay_on_commit`, `at`, `now` and `chunks`."""
