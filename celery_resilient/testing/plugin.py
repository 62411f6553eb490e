"""The pytest plugin for projects that use celery-resilient."""
