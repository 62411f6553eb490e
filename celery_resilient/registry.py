"""The tracked tasks of a Celery app, and their policies."""

from collections import defaultdict

from celery import Celery, Task

from celery_resilient.policy import Policy, declared


def tracked_tasks(app: Celery) -> dict[str, Task]:
    return {name: task for name, task in app.tasks.items() if getattr(task, "is_tracked", False)}


def policies_of(app: Celery) -> dict[Policy, list[str]]:
    """Every policy that the code declares or a task names, with the names of its tasks."""
    tasks, policies = defaultdict(list), dict(declared())
    for name, task in tracked_tasks(app).items():
        if task.follows_policy:
            policies[task.code_policy.name] = task.code_policy
            tasks[task.code_policy.name].append(name)
    return {policy: tasks[name] for name, policy in policies.items()}
