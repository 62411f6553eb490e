"""What the subcommands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar

from django.db import transaction
from django.db.models import QuerySet
from tqdm import tqdm

from django_celery_resilient import times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report
from django_celery_resilient.operations import batches, bulk
from django_celery_resilient.queries.filters import Filters, JobFilters
from django_celery_resilient.queries.selection import Selection
from django_celery_resilient.queries.spelling import closest

_FILTER = "filter_"


class Subcommand:
    """Its docstring is its help. It refuses bad input with a `ValueError` or a `ValidationError`."""

    changes: ClassVar[bool] = False

    def __init__(self, options: Namespace) -> None:
        self.options = options

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        pass

    def run(self) -> Report:
        raise NotImplementedError

    @property
    def filters(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self.options).items() if value is not None}
        return {
            name.removeprefix(_FILTER): value for name, value in given.items() if name.startswith(_FILTER)
        }

    def counted(self, done: str, count: int, *notes: str, **more: Any) -> Report:
        """Say how many rows were changed, or would be. `done` reads like "Letters replayed"."""
        dry = self.options.dry_run
        text = f"{done}: {count:,}{' (dry run: nothing was changed)' if dry else ''}"
        return Report({"count": count, "dry_run": dry, **more}, "\n".join((text, *notes)))

    @contextmanager
    def rolled_back_if_dry(self) -> Iterator[None]:
        """A dry run makes the real change and rolls it back, so it refuses all that a real run would."""
        with bulk.writing(using := write_alias()):
            yield
            transaction.set_rollback(self.options.dry_run, using)

    @contextmanager
    def progress(self, total: int) -> Iterator[bulk.Progress]:
        """A bar on the standard error, if that is a terminal."""
        with tqdm(total=total, unit="", leave=False, disable=None if self.options.verbosity else True) as bar:
            yield bar.update


class ChoosingSubcommand(Subcommand):
    """One that changes the rows that ids or filters choose."""

    changes = True

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="id", help="As `list` prints it.")
        parser.add_argument("--all", action="store_true", help="Needed if there is no id and no filter.")
        add_filters(parser, cls.kind_of_filters(), but=["ids"])

    @classmethod
    def kind_of_filters(cls) -> type[Filters[Any]]:
        return JobFilters

    @property
    def filters(self) -> dict[str, Any]:
        filters = super().filters | ({"ids": self.options.ids} if self.options.ids else {})
        if not (filters or self.options.all):
            raise ValueError("Give ids or filters, or --all to mean every one.")
        return filters

    def chosen(self) -> QuerySet[Any]:
        return self.kind_of_filters()(self.filters).apply().using(write_alias())


class BulkSubcommand(ChoosingSubcommand):
    """One of the batches' operations, done here and now or handed to the workers."""

    action: ClassVar[str]
    done: ClassVar[str]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--background", action="store_true", help="Leave the work to the workers, as a batch."
        )

    @classmethod
    def kind_of_filters(cls) -> type[Filters[Any]]:
        return batches.OPERATIONS[cls.action].filters

    def keywords(self) -> dict[str, Any]:
        """The operation's own."""
        return {}

    def eligible(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Those of the matching rows that the operation will not pass over."""
        return rows

    def confirm(self, count: int) -> None:
        """Ask before acting on the counted rows, and raise `ValueError` for no. Later rows are left out."""

    def cautions(self, rows: QuerySet[Any]) -> dict[str, int]:
        """What a person should know about the matching rows: sentences, each with how many it is true of."""
        return {}

    def run(self) -> Report:
        operation, keywords = batches.OPERATIONS[self.action], self.keywords() | {"actor": self.options.actor}
        rows = batches.matching(self.filters, self.action, as_of := times.now())
        operation.run(rows.none(), **keywords)  # A dry run must refuse what the real one would.
        notes = [f"{words}: {count:,}" for words, count in self.cautions(rows).items() if count]
        report = self._act(rows, as_of, keywords)
        return report._replace(text="\n".join((report.text, *notes)))

    def _act(self, rows: QuerySet[Any], as_of: datetime, keywords: dict[str, Any]) -> Report:
        operation, total, eligible = batches.OPERATIONS[self.action], rows.count(), self.eligible(rows)
        self.confirm(total)
        if self.options.dry_run:
            return self._outcome(total if eligible is rows else eligible.count(), total)
        if self.options.background:
            batch = batches.start(self.filters, action=self.action, as_of=as_of, **keywords)
            text = f"Batch {batch.pk} of {batch.total:,} is with the workers. See `resilient list batches`."
            return Report({"count": batch.total, "dry_run": False, "batch": batch.pk}, text)
        with self.progress(total) as advance:
            return self._outcome(operation.run(rows, progress=advance, **keywords), total)

    def _outcome(self, count: int, total: int) -> Report:
        passed_over = max(total - count, 0)
        notes = [f"Passed over: {passed_over:,}"] if passed_over else []
        return self.counted(
            self.done, count, *notes if total else self._near_misses(), passed_over=passed_over
        )

    def _near_misses(self) -> Iterator[str]:
        """Nothing matched, which may be right, or may be a name that is spelled wrongly."""
        filters = self.kind_of_filters()(self.filters)
        if named := [name for name in ("task", "policy", "queue") if name in filters.values]:
            known = Selection(filters).known()
            for name in named:
                value, names = filters.values[name], known[filters.column(name)]
                if value not in names and (hint := did_you_mean(value, names)):
                    yield f"None has the {name} {value!r}. {hint}"


class NotedSubcommand(BulkSubcommand):
    """One that cannot be undone, and so takes a note."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--note", default="", help="Why, for the audit.")

    def keywords(self) -> dict[str, Any]:
        return {"note": self.options.note}


def add_filters(parser: ArgumentParser, *kinds: type[Filters[Any]], but: Collection[str] = ()) -> None:
    group = parser.add_argument_group("filters")
    for name, field in {name: field for kind in kinds for name, field in kind.base_fields.items()}.items():
        if name not in but:
            flags = ("-q", "--search") if name == "q" else (f"--{name.replace('_', '-')}",)
            group.add_argument(*flags, dest=_FILTER + name, metavar="", help=str(field.help_text))


def require_known(kind: str, name: str, known: Collection[str], otherwise: str = "") -> None:
    if name not in known:
        sentences = (f"There is no {kind} {name!r}.", did_you_mean(name, known), otherwise)
        raise ValueError(" ".join(filter(None, sentences)))


def did_you_mean(name: str, known: Collection[str]) -> str:
    containing = (each for each in sorted(known, key=len) if name.lower() in each.lower())
    near = closest(name, known) or next(containing, None)
    return f"Did you mean {near!r}?" if near else ""
