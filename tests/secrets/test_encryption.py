"""Encryption at rest, keys that are missing, and their rotation."""

import pytest
from celery import chord, shared_task
from django.apps import apps
from django.core.management import CommandError
from django.db.models import BinaryField
from hypothesis import given
from hypothesis import strategies as st

from celery_resilient import Debounce, Policy, ResilientTask
from celery_resilient.core import encryption
from django_celery_resilient import checks
from django_celery_resilient.models import ChordPart, DeadLetter, Job, Step
from django_celery_resilient.operations.rotation import OF_CHORDS, OF_JOBS
from tests.secrets import tasks
from tests.secrets.support import NEW_KEY, OLD_KEY, command, dump, found_in, page, planted, staff

SECRET = planted(1)


@pytest.fixture
def use_keys(settings):
    def use(*keys):
        settings.CELERY_RESILIENT_ENCRYPTION_KEYS = list(keys)

    return use


@pytest.fixture
def kit(resilient):
    resilient.allow_letters()
    return resilient


def one_of_each(kit):
    """A kept result, an edited letter, and a sleeping job with steps and a signal.

    Masking hides no `SECRET`.
    """
    tasks.echoes.delay(SECRET)
    tasks.pays.delay(SECRET, "DE02")
    sleeper = tasks.sleeps.delay("token", SECRET)
    kit.advance()
    Job.objects.filter(task_id=sleeper.id).signal("unheard", SECRET)
    command("edit", DeadLetter.objects.get().pk, "--args", f'["{SECRET}", "DE03"]')
    kit.advance()
    return sleeper


def assert_all_opens(kit, sleeper):
    assert kit.job(tasks.echoes).row.result == SECRET
    letter = DeadLetter.objects.get()
    assert SECRET in page(staff(payload=False), "deadletter_change", letter.pk)
    assert SECRET in command("list", "--json")[0]["arguments"]
    revealed = page(staff(payload=True), "deadletter_payload", letter.pk)
    assert all(text in revealed for text in ("DE02", "DE03", f"refused {SECRET}"))
    assert f"receipt for {SECRET}" in page(staff(payload=True), "job_payload", kit.job(sleeper).row.pk)
    assert f"receipt for {SECRET}" in command("show", sleeper.id, "--reveal")
    kit.drain()
    assert sleeper.get()[1] == f"receipt for {SECRET}"


def test_with_a_key_no_payload_is_in_the_database_and_all_of_them_open(kit, use_keys):
    use_keys(OLD_KEY)
    sleeper = one_of_each(kit)
    assert found_in(dump()) == []
    assert_all_opens(kit, sleeper)


def test_rows_in_the_clear_open_once_there_is_a_key(kit, use_keys):
    sleeper = one_of_each(kit)
    use_keys(NEW_KEY)
    assert found_in(dump())
    assert_all_opens(kit, sleeper)


@pytest.mark.parametrize("before", [[], [OLD_KEY]], ids=["in the clear", "an old key"])
def test_after_a_rotation_only_the_first_key_is_needed(kit, use_keys, before):
    use_keys(*before)
    sleeper = one_of_each(kit)
    use_keys(NEW_KEY, *before)
    stored = list(dump())
    expected = command("rotate-keys", "--dry-run", "--json")["count"]
    assert list(dump()) == stored
    assert [command("rotate-keys", "--json")["count"] for _ in range(2)] == [expected, 0]
    use_keys(NEW_KEY)
    assert found_in(dump()) == []
    assert_all_opens(kit, sleeper)


def test_a_rotation_names_what_it_cannot_read_and_does_the_rest(kit, use_keys):
    with pytest.raises(CommandError, match="set CELERY_RESILIENT_ENCRYPTION_KEYS"):
        command("rotate-keys")
    tasks.echoes.delay(SECRET)
    use_keys(OLD_KEY)
    [old] = encryption.key_ids()
    tasks.echoes.delay(SECRET)
    use_keys(NEW_KEY)
    with pytest.raises(CommandError, match=rf"left as they were: 2 \(encrypted with key {old}"):
        command("rotate-keys")
    assert found_in(dump()) == []


@shared_task(base=ResilientTask, policy=Policy("lined"), ordered_by="line")
def in_line(line, number):
    return number


@pytest.mark.parametrize("task", [tasks.echoes, in_line])
def test_a_job_waits_for_its_key_and_holds_up_no_other(kit, use_keys, task):
    def send(name):
        return task.delay(name, *[1] * (task is in_line))

    use_keys(OLD_KEY)
    unreadable = send("a")
    use_keys(NEW_KEY)
    readable = send("b")
    kit.drain()
    waiting = kit.job(unreadable)
    assert (waiting.state, waiting.history, kit.job(readable).state) == ("queued", [], "succeeded")
    assert "lacks here" in page(staff(payload=True), "job_payload", waiting.row.pk)
    use_keys(NEW_KEY, OLD_KEY)
    kit.drain()
    assert kit.job(unreadable).state == "succeeded"


def test_a_job_waits_for_the_key_of_a_step_and_a_rotation_frees_it(kit, use_keys):
    use_keys(NEW_KEY)
    result = tasks.sleeps.delay("token")
    use_keys(OLD_KEY, NEW_KEY)
    kit.advance()
    use_keys(NEW_KEY)
    kit.drain()
    job = kit.job()
    assert (job.state, job.row.failures, Step.objects.count()) == ("waiting", 0, 3)
    assert ["has encryption key" in entry.why for entry in job.history].count(True) == 1
    use_keys(NEW_KEY, OLD_KEY)
    command("rotate-keys")
    use_keys(NEW_KEY)
    kit.drain()
    assert result.get()[1] == "receipt for ann"


def test_every_binary_column_is_rotated():
    rotated = {(model, name) for model, names in (OF_JOBS | OF_CHORDS).items() for name in names}
    models = apps.get_app_config("django_celery_resilient").get_models()
    binary = {
        (each, field.name) for each in models for field in each._meta.fields if isinstance(field, BinaryField)
    }
    assert {(model._meta.concrete_model, name) for model, name in binary} <= rotated


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
def test_a_chord_that_its_backend_has_lost_waits_for_the_key_of_a_result(kit, use_keys):
    use_keys(NEW_KEY)
    members = [tasks.echoes.s(SECRET), tasks.echoes.s(2).set(countdown=60)]
    body = chord(members)(tasks.echoes.s())
    use_keys(OLD_KEY, NEW_KEY)
    kit.advance()
    assert ChordPart.objects.exclude(value=None).count() == 1
    assert found_in(dump()) == []
    Job.objects.filter(state="succeeded").delete()
    tasks.echoes.backend.client.cache.clear()

    use_keys(NEW_KEY)
    kit.drain()
    assert Job.objects.get().state == "unnotified"
    use_keys(NEW_KEY, OLD_KEY)
    command("rotate-keys")
    use_keys(NEW_KEY)
    kit.drain()
    assert kit.job(body).row.result == [SECRET, 2]


def test_a_letter_is_replayed_by_a_process_that_lacks_its_key(kit, use_keys):
    use_keys(OLD_KEY)
    tasks.pays.delay("ann", "DE02")
    kit.drain()
    use_keys()
    assert DeadLetter.objects.all().replay() == 1


@shared_task(base=ResilientTask, unique=Debounce(10, by="name"))
def debounced(name, version):
    return version


def test_a_call_that_cannot_be_merged_for_want_of_a_key_is_a_job_of_its_own(kit, use_keys):
    for key, version in ((OLD_KEY, 1), (NEW_KEY, 2)):
        use_keys(key)
        debounced.delay("ann", version)
        kit.advance()
    use_keys(NEW_KEY, OLD_KEY)
    kit.drain()
    assert list(Job.objects.values_list("state", flat=True)) == ["succeeded"] * 2


@pytest.mark.parametrize(
    "keys", [f"{NEW_KEY}, {OLD_KEY}\n", (f" {NEW_KEY}", OLD_KEY.encode())], ids=["text", "tuple"]
)
def test_keys_may_be_written_in_any_ordinary_way(settings, use_keys, keys):
    use_keys(NEW_KEY, OLD_KEY)
    expected = encryption.key_ids()
    settings.CELERY_RESILIENT_ENCRYPTION_KEYS = keys
    assert encryption.key_ids() == expected


@pytest.mark.parametrize("keys", ["hunter2", [None], ["", OLD_KEY], [OLD_KEY[:-2]], 5])
def test_a_bad_key_is_refused_without_being_quoted(settings, keys):
    settings.CELERY_RESILIENT_ENCRYPTION_KEYS = keys
    [problem] = checks.check_settings()
    assert problem.msg.startswith("CELERY_RESILIENT_ENCRYPTION_KEYS has an entry that is not a key")
    with pytest.raises(ValueError, match="not a key"):
        encryption.encrypt("anything")


def test_any_value_comes_back_within_the_room_that_was_promised(use_keys):
    use_keys(NEW_KEY)

    @given(st.binary(min_size=1) | st.text(st.characters(), min_size=1), st.integers(200, 5000))
    def check(value, capacity):
        assert encryption.decrypt(encryption.encrypt(value)) == value
        assert len(encryption.encrypt(bytes(encryption.room_in(capacity)))) <= capacity

    check()
    with pytest.raises(ValueError, match="damaged"):
        encryption.decrypt(encryption.encrypt("value")[:-8] + "AAAAAAA=")
