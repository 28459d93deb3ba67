"""Dates in cells, as days since 1970."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mstrain.core.dtypes import Array
from mstrain.data.tables.numbers import STRAY, Cells, as_array, mostly

SECONDS_A_DAY = 86_400
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_GAP = r"(?:[-/. ]|[.,] )"
# The same pattern serves Arrow's RE2, to find a column of dates, and Python, to read one.
_DATE = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(\d{{4}}|{_DAY}|{_MONTH}){_GAP}({_DAY}|{_MONTH}){_GAP}(\d{{4}}|\d{{1,2}})"
    r"(?:(?:t|,? )(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?"
    r" ?(?:z|utc|([-+]\d\d):?(\d\d)?)?)?$"
)
_PARTS = re.compile(_DATE).match
_LAST_YEAR_OF_THIS_CENTURY = 68  # as POSIX reads years of two digits


def are_dates(names: Cells, counts: Array) -> bool:
    """Whether a column that has these trimmed values, so often each, is one of dates."""
    fitting = as_array(pc.match_substring_regex(names, _DATE))
    if not mostly(fitting, as_array(pc.not_equal(names, "")), counts):
        return False
    some = names.filter(fitting)[:100]  # codes such as 12-34-56 have the look, but are no dates
    real = np.isfinite(days(some, True)) | np.isfinite(days(some, False))
    return bool(real.mean() >= 0.5)


def days(names: Cells, day_first: bool) -> Array:
    """NaN for an empty cell, and STRAY for one that is not a date. No time zone means UTC."""
    present = pc.if_else(pc.equal(names, ""), pa.scalar(None, pa.string()), names)
    for zone in None, "UTC":
        with suppress(pa.ArrowInvalid):  # Arrow reads ISO 8601 a hundred times as fast
            moments = present.cast(pa.timestamp("us", zone)).cast(pa.int64())
            return as_array(moments) / 1e6 / SECONDS_A_DAY
    return np.array([_seconds(name, day_first) / SECONDS_A_DAY for name in names.to_pylist()])


def _seconds(name: str, day_first: bool) -> float:
    if not (match := _PARTS(name.lower())):
        return STRAY if name else np.nan
    first, second, third, hours, minutes, seconds, half, zone_hours, zone_minutes = match.groups()
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif len(third) < 2:
        return STRAY
    elif second.isalpha() or (not first.isalpha() and (day_first or f"{first}.{second}." in name)):
        day, month, year = first, second, third  # nobody writes the month first with dots
    else:
        month, day, year = first, second, third
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_YEAR_OF_THIS_CENTURY else 1900
    hour = int(hours or 0) if half is None else int(hours) % 12 + 12 * (half == "pm")
    try:
        moment = datetime(
            century + int(year),
            _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month),
            int(day.rstrip("stndrh")),
            hour,
            int(minutes or 0),
            tzinfo=_zone(zone_hours, zone_minutes),
        )
    except ValueError:
        return STRAY
    return moment.timestamp() + float(seconds or 0)


def _zone(hours: str | None, minutes: str | None) -> timezone:
    if hours is None:
        return UTC
    return timezone(timedelta(hours=int(hours), minutes=int(hours[0] + (minutes or "0"))))
