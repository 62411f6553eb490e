"""A job whose keys are pinned in test_keys.py and stored_keys.json. Its calls must stay as they are."""

from celery_resilient import step

calls = []


def get(what, **_options):
    calls.append(what)
    return len(calls)


def body():
    user = {"id": 7, "name": "Ann"}
    values = [
        step.run(lambda: get("reserve")),
        step.run(lambda: get(f"/users/{user['id']}")),
        step.run(lambda: get(f"it's {user['name']!r:>{user['id']}}\n")),
        step.run(lambda: get("login", password="swordfish")),
        step.run(lambda: get("correct horse battery staple", stripe_key="abc")),
        step.run(
            lambda: get(
                f"{user['id']}: a call that is so long that its key was cut short and ended in a digest",
                token="abc",
                note="of the masked text, which cannot be compared with anything but the very same text",
            )
        ),
        step.run(f"named-{user['id']}", lambda: get("named")),
    ]
    first = step.run(lambda: get(f"twin {user['id']}"))
    second = step.run(lambda: get(f"twin {user['id']}"))
    step.delay(60)
    return [*values, first, second, step.run(lambda: get("last"))]
