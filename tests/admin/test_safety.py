"""What holds for every URL: permissions, POST only, auditing, and text that stays text."""

import re
from typing import NamedTuple

import pytest
from django.contrib import admin
from django.test import Client
from django.urls import include, path

from django_celery_resilient import times
from django_celery_resilient.admin import PAGES, register
from django_celery_resilient.models import Action, DeadLetter
from tests.admin.conftest import MARKUP
from tests.admin.support import APP, everything, links, text, url

VIEW, PAYLOAD, REPLAY = "view_deadletter", "view_payload", "replay_deadletter"
EDIT, DISCARD, PAUSE, TUNE = "edit_arguments", "discard_deadletter", "pause_jobs", "change_retrypolicy"
SIGNAL = "signal_job"
ALL = {VIEW, PAYLOAD, REPLAY, EDIT, DISCARD, PAUSE, TUNE, SIGNAL}


class Door(NamedTuple):
    """`get` and `post` are the permissions that each method takes besides viewing; None if it is refused."""

    rows: tuple = ()
    get: set | None = frozenset()
    post: set | None = None
    data: tuple = ()


def form(*needs, rows=(), **data):
    return Door(rows, set(needs), set(needs), tuple(data.items()))


def button(needs, *rows):
    return Door(rows, None, {needs})


DOORS = {
    **{f"{model._meta.model_name}_changelist": Door() for model in PAGES},
    "deadletter_change": Door(("letter",)),
    "deadletter_payload": Door(("letter",), {PAYLOAD}),
    "deadletter_replay_one": button(REPLAY, "letter"),
    "deadletter_edit": form(EDIT, PAYLOAD, REPLAY, rows=("letter",), args="[8]", kwargs="{}"),
    "deadletter_replay": form(REPLAY),
    "deadletter_discard": form(DISCARD),
    "job_change": Door(("job",)),
    "job_payload": Door(("job",), {PAYLOAD}),
    "job_signal": form(SIGNAL, rows=("job",), name="approval"),
    "job_run_now": form(REPLAY),
    "job_postpone": form(REPLAY, seconds="1h"),
    "job_cancel": form(DISCARD),
    "retrypolicy_add": form(TUNE, name="new"),
    "retrypolicy_change": Door(("policy",), post={TUNE}, data=(("max_attempts", "5"),)),
    "retrypolicy_preview": Door(),
    "retrypolicy_preview_one": Door(("policy",)),
    "retrypolicy_revert": button(TUNE, "policy", "change"),
    "retrypolicy_delete": form(TUNE, rows=("unused_policy",)),
    "pause_add": form(PAUSE, policy="default"),
    "pause_resume": button(PAUSE, "pause"),
    "circuit_reset": button(PAUSE, "circuit"),
    "replaybatch_change": Door(("batch",)),
    "replaybatch_stop": button(DISCARD, "batch"),
    "replaybatch_continue": button(DISCARD, "stopped_batch"),
}

desk = admin.AdminSite(name="desk")
register(desk)
urlpatterns = [path("admin/", admin.site.urls), path("staff/", include([path("desk/", desk.urls)]))]


def address(world, name):
    return url(name, *(getattr(world, row).pk for row in DOORS[name].rows))


def post(client, world, name):
    return client.post(address(world, name), {"as_of": times.now().isoformat(), **dict(DOORS[name].data)})


def pages(client, world, prefix="/admin/"):
    addresses = [address(world, name) for name, door in DOORS.items() if door.get is not None]
    addresses += [url("deadletter_changelist", view="groups"), url("job_change", world.letter.job_id)]
    addresses += [url("job_changelist", task=MARKUP, root=MARKUP), url("job_changelist", since=MARKUP)]
    addresses += [url("deadletter_changelist", q=MARKUP, policy=MARKUP + "s"), url("job_cancel", task=MARKUP)]
    return [client.get(each.replace("/admin/", prefix)) for each in addresses]


def test_the_table_of_doors_lists_every_url():
    names = {pattern.name for model in PAGES for pattern in admin.site.get_model_admin(model).urls}
    assert names == {f"{APP}_{name}" for name in DOORS}


@pytest.mark.parametrize("name", DOORS)
def test_a_url_takes_its_permissions_and_no_others(as_staff, world, name):
    door = DOORS[name]
    for send, needs, success in (
        (lambda client, *_: client.get(address(world, name)), door.get, 200),
        (post, door.post, 302),
    ):
        before = everything()
        if needs is None:
            assert send(as_staff(*ALL), world, name).status_code == 405
            continue
        # Whoever may change policies may see them, as everywhere in Django's admin.
        viewing = {VIEW, TUNE} if name.startswith("retrypolicy") else {VIEW}
        for missing in (viewing, *({each} for each in needs)):
            assert send(as_staff(*ALL - missing), world, name).status_code == 403
        assert everything() == before
        assert send(as_staff(VIEW, *needs), world, name).status_code == success
    assert door.post is None or Action.objects.filter(actor="sam").exclude(verb="reveal").exists()


def test_nobody_gets_in_without_being_staff_or_posts_without_a_csrf_token(world, admin_user):
    client, before = Client(enforce_csrf_checks=True), everything()
    admin_user.is_staff = False
    admin_user.save()
    client.force_login(admin_user)
    assert {client.get(address(world, name)).url.partition("?")[0] for name in DOORS} == {"/admin/login/"}
    admin_user.is_staff = True
    admin_user.save()
    assert {post(client, world, name).status_code for name in DOORS} == {403}
    assert everything() == before


def test_a_models_own_view_permission_opens_only_its_pages(as_staff, world):
    client = as_staff("view_job")
    opened = {name for name in DOORS if client.get(address(world, name)).status_code == 200}
    assert opened == {"job_changelist", "job_change"}


def test_looking_changes_nothing_but_the_record_of_who_saw_a_payload(admin_client, world):
    admin_client.get(url("retrypolicy_changelist"))  # Lists the policies of the code.
    before = everything()
    pages(admin_client, world)
    after = everything()
    assert [row["verb"] for row in after.pop("Action")[len(before.pop("Action")) :]] == ["reveal"] * 3
    assert after == before


def test_a_viewer_is_offered_no_button_that_would_be_refused(as_staff, world):
    client = as_staff(VIEW)
    seen = [page for page in pages(client, world) if page.status_code == 200]
    offered = {href for page in seen for href, _ in links(page) if href.startswith("/")}
    assert len(offered) > 20
    assert {href for href in offered if client.get(href).status_code != 200} == set()
    assert not any(
        re.search(rb"<button[^>]*>(Replay|Save|Resume|Reset|Revert|Stop)<", page.content) for page in seen
    )


def test_secrets_are_shown_only_on_the_pages_that_take_the_payload_permission(as_staff, world):
    def secrets(client):
        return {
            found
            for page in pages(client, world)
            for found in re.findall(r"secret-\w+", page.content.decode())
        }

    assert secrets(as_staff(*ALL - {PAYLOAD})) == set()
    assert secrets(as_staff(VIEW, PAYLOAD)) == {"secret-now", "secret-before", "secret-step", "secret-job"}


def test_markup_stays_text_and_nothing_is_inline_or_foreign(admin_client, world):
    seen = pages(admin_client, world)
    assert sum(MARKUP in text(page) for page in seen) > 15
    for page in seen:
        assert "<img src=x" not in page.content.decode()
        assert not re.search(
            rb"<script(?![^>]* src=\"/static/)|<style| style=|(src|href)=\"(https?:)?//", page.content
        )


@pytest.mark.urls(__name__)
def test_on_another_admin_site_every_link_stays_on_that_site(admin_client, world):
    seen = pages(admin_client, world, "/staff/desk/")
    assert {page.status_code for page in seen} == {200, 400}
    assert not any(b'"/admin/' in page.content for page in seen)
    replayed = admin_client.post(f"/staff/desk/{APP}/deadletter/{world.letter.pk}/replay/")
    assert replayed.url == f"/staff/desk/{APP}/deadletter/{world.letter.pk}/change/"


@pytest.mark.parametrize(
    "changes",
    [{"USE_TZ": False}, {"LANGUAGE_CODE": "de", "USE_THOUSAND_SEPARATOR": True, "TIME_ZONE": "Asia/Kolkata"}],
    ids=["naive times", "another locale"],
)
def test_every_page_and_form_works_under_other_settings(admin_client, settings, request, changes):
    for name, value in changes.items():
        setattr(settings, name, value)
    world = request.getfixturevalue("world")
    assert [page.status_code for page in pages(admin_client, world) if page.status_code != 200] == [400]
    for name in (name for name, door in DOORS.items() if door.post):
        DeadLetter.objects.update(status="open")
        assert post(admin_client, world, name).status_code == 302, name


def test_a_row_that_is_gone_leads_to_its_list_with_a_reason(admin_client):
    response = admin_client.get(url("deadletter_change", 10**30), follow=True)
    assert "That dead letter does not exist. It may have been pruned or erased." in text(response)
