"""The only place that touches Celery's worker internals.

The consumer receives a message (`reception`) and hands it to the pool (`request`). There the job is
claimed and run (`execution`, `job_run`), and Celery is told of its outcome (`telling`, `chords`).
Around them, each worker has a few threads (`node`).
"""
