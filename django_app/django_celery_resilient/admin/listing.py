"""A list of letters or jobs: its filter bar, its page of rows, and why it is empty."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, NamedTuple
from urllib.parse import urlencode

from django.core import signing
from django.http import Http404, QueryDict
from django.utils.translation import gettext as _

from django_celery_resilient.queries.descriptions import describe_filters
from django_celery_resilient.queries.fields import SomeOf
from django_celery_resilient.queries.filters import Filters, M
from django_celery_resilient.queries.selection import Position, Selection
from django_celery_resilient.queries.spelling import closest
from django_celery_resilient.templatetags.resilient_admin import moment

PAGE = 50

_MENUS = ("status", "state", "reason", "waiting_for", "task", "policy", "queue")
_BOXES = ("partition", "since", "until")
_NOT_FILTERS = ("after", "view", "page", "list")


class Control(NamedTuple):
    """One input of the filter bar: a menu if it has options, and otherwise a text box."""

    name: str
    label: Any
    value: str
    options: list[tuple[str, Any]] | None = None


def given(data: QueryDict) -> dict[str, str]:
    """A request's filters. Ticked boxes repeat a name."""
    return {name: ",".join(data.getlist(name)) for name in data if name not in _NOT_FILTERS}


def did_you_mean(text: str, known: Iterable[str]) -> str:
    near = closest(text, known)
    return _("Did you mean “%s”?") % near if near else ""


def in_words(filters: Filters[Any]) -> list[tuple[Any, Any]]:
    """Each filter's label and value, for a person to check."""
    return [
        (filters.fields[name].label, moment(value) if isinstance(value, datetime) else value)
        for name, value in describe_filters(filters).items()
    ]


class Listing(Generic[M]):
    def __init__(self, kind: type[Filters[M]], data: QueryDict, defaults: dict[str, str]) -> None:
        # The bar submits its empty boxes too. A search looks everywhere.
        typed = {name: text for name, text in given(data).items() if text.strip()}
        self.typed = typed if "q" in typed else defaults | typed
        self._by_default = {name: self.typed[name] for name in self.typed.keys() - typed.keys()}
        self.filters: Filters[M] = kind(self.typed)
        self.valid = self.filters.is_valid()
        self.selection: Selection[M] = Selection(self.filters if self.valid else kind({}))
        self._after = _position(cursor) if (cursor := data.get("after")) else None

    @property
    def query(self) -> str:
        return urlencode(self.typed)

    @property
    def rows(self) -> list[M]:
        return self._page[:PAGE]

    @property
    def older(self) -> str:
        """The cursor of the next page, if there is one."""
        if len(self._page) <= PAGE:
            return ""
        last = self.rows[-1]
        return cursor_at(Position(getattr(last, self.filters.time_field), last.pk))

    @property
    def controls(self) -> list[Control]:
        return [self._control(name) for name in (*_MENUS, *_BOXES) if name in self.filters.fields]

    @property
    def chips(self) -> Iterator[tuple[Control, str, str]]:
        """The filters that came by a link and have no input: each, its words, and the query without it."""
        described = describe_filters(self.filters) if self.valid else self.typed
        for name, text in self.typed.items():
            if name in self.filters.fields and name not in ("q", *_MENUS, *_BOXES):
                rest = urlencode({other: each for other, each in self.typed.items() if other != name})
                yield Control(name, self.filters.fields[name].label, text), described[name], rest

    @property
    def near_misses(self) -> Iterator[str]:
        """A sentence for each name that no row has."""
        for name in ("task", "policy", "queue"):
            known, text = self._known[self.filters.column(name)], self.filters.values.get(name)
            if text and text not in known:
                words = {"filter": self.filters.fields[name].label, "text": text}
                hint = did_you_mean(text, known)
                yield _("%(filter)s: there is none named “%(text)s” here.") % words + f" {hint}"

    @property
    def found_by_search_alone(self) -> bool:
        """Whether the searched key has rows that the other filters hide."""
        return "q" in self.typed and Selection(type(self.filters)({"q": self.typed["q"]})).rows.exists()

    @cached_property
    def _page(self) -> list[M]:
        return self.selection.page(PAGE + 1, self._after) if self.valid else []

    @cached_property
    def _known(self) -> dict[str, list[str]]:
        return self.selection.known()

    def _control(self, name: str) -> Control:
        value, options = self._shown(name), self._options(name)
        if options and name in self._by_default:
            # A default is submitted as a blank, so that it does not narrow a search for a key.
            value, options = "", [("" if each == value else each, label) for each, label in options]
        return Control(name, self.filters.fields[name].label, value, options)

    def _shown(self, name: str) -> str:
        field, value = self.filters.fields[name], self.filters.cleaned_data.get(name)
        if isinstance(field, SomeOf) and name not in self.filters.errors:
            return ",".join(value) if value and value != list(field.choices) else self._everything(name)
        return self.typed.get(name, "").strip()

    def _options(self, name: str) -> list[tuple[str, Any]] | None:
        if name not in _MENUS:
            return None
        field, shown = self.filters.fields[name], self._shown(name)
        if isinstance(field, SomeOf):
            known = field.choices
        else:
            known = {value: value for value in self._known[self.filters.column(name)]}
        options = {self._everything(name): _("All")} | known
        options.setdefault(shown, ", ".join(str(known.get(part, part)) for part in shown.split(",")))
        return list(options.items())

    @staticmethod
    def _everything(name: str) -> str:
        # Without a status, the list is of open letters.
        return "all" if name == "status" else ""


def cursor_at(position: Position) -> str:
    return signing.dumps([position.time.isoformat(), str(position.pk)], salt=__name__)


def _position(cursor: str) -> Position:
    try:
        time, pk = signing.loads(cursor, salt=__name__)
    except signing.BadSignature:
        raise Http404(_("This link to a page of the list is damaged.")) from None
    return Position(datetime.fromisoformat(time), pk)
