"""Counts that know whether they are exact."""

from dataclasses import dataclass

from django.utils.formats import number_format
from django.utils.translation import gettext as _


@dataclass(frozen=True, order=True)
class Amount:
    value: int = 0
    exact: bool = True

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.value + other.value, self.exact and other.exact)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __str__(self) -> str:
        if self.exact:
            return number_format(self.value, force_grouping=True)
        two_digits = round(self.value, 2 - len(str(self.value)))
        return _("about %s") % number_format(two_digits, force_grouping=True)
