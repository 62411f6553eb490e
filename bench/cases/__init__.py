"""One module a subject. Each function that `@case` marks yields the figures of one case."""
