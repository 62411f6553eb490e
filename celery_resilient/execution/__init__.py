"""Running a job: the same stages on a worker, in `now()`, in eager mode and in the test kit."""
