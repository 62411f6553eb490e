"""Every private name and patch of Celery, Kombu and billiard.

All apply to 5.6 and 5.7 unless they say otherwise.

A message is stored by `receiver`. A claimed job is handed to the pool by `dispatcher` and `request`, runs
there through `pool_entry`, and Celery hears of its outcome through `notifying` and `chords`.
"""
