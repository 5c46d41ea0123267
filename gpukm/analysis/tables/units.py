"""Percentages, amounts of money and durations that are written as text."""

import re

import pyarrow as pa
import pyarrow.compute as pc

PERCENT, SECONDS = "%", "seconds"
CURRENCY_SIGNS = "$\xa2-\xa5\u0e3f\u20a0-\u20cf\uff04\uffe0-\uffe6"
CURRENCY_CODES = (
    "usd|eur|gbp|jpy|cny|rmb|inr|chf|cad|aud|nzd|hkd|sgd|sek|nok|dkk|pln|czk|brl|mxn|zar|krw"
    "|rs|rp|rm|kr|fr|z\u0142"
)
_CURRENCY = rf"[A-Z]{{0,3}}[{CURRENCY_SIGNS}]|(?i:{CURRENCY_CODES})\.?"
_QUANTITY = (
    rf"^(?P<open>\(?)(?P<outer_sign>[-+]?)(?P<prefix>{_CURRENCY}|)\pZ*(?P<inner_sign>[-(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'\pZ]*\d)?)\pZ*"
    rf"(?P<suffix>{_CURRENCY}|%|)(?P<close>\)?)$"
)
_DURATION = re.compile(
    r"(?:(-?\d+) days?,? ?\+?)?(?:(-?)(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?))?", re.ASCII
)
# In an amount of money, these commas cannot be decimal marks.
_GROUPED_AMOUNT = r"^\d{1,3}(,\d{3})+\.\d+$"
_GROUPED_WHOLE_AMOUNT = r"^[1-9]\d{0,2}(,\d{3})+$"


def split_units(texts: pa.Array, decimal: str) -> tuple[pa.Array, pa.Array]:
    """Return each text's number, with the decimal mark `decimal`, and its unit or null.

    "($1,200.50)" gives "-1200.50" and "$"; "0:01:30" gives "90.0" and "seconds". A text without a
    unit is returned unchanged.
    """
    parts = pc.extract_regex(pc.replace_substring(texts, "\N{MINUS SIGN}", "-"), _QUANTITY)
    opening, outer_sign, prefix, inner_sign, digits, suffix, closing = parts.flatten()
    signs = pc.binary_join_element_wise(opening, outer_sign, inner_sign, closing, "")
    has_unit = pc.and_(
        pc.xor(pc.equal(prefix, ""), pc.equal(suffix, "")),
        pc.is_in(signs, pa.array(["", "+", "-", "()"])),
    ).fill_null(False)
    if decimal == ".":
        is_grouped = pc.or_(
            pc.match_substring_regex(digits, _GROUPED_AMOUNT),
            pc.and_(
                pc.match_substring_regex(digits, _GROUPED_WHOLE_AMOUNT),
                pc.match_substring_regex(prefix, "^(US)?[$\xa3\xa5]$"),
            ),
        )
        digits = pc.if_else(is_grouped, pc.replace_substring(digits, ",", ""), digits)
    minus = pc.if_else(pc.is_in(signs, pa.array(["-", "()"])), "-", "")
    numbers = pc.if_else(has_unit, pc.binary_join_element_wise(minus, digits, ""), texts)
    units = pc.if_else(has_unit, pc.binary_join_element_wise(prefix, suffix, ""), None)
    if (is_candidate := pc.match_substring_regex(texts, r"\d:\d\d:|\d days?$")).true_count:
        durations = [
            _parse_seconds(text, decimal) for text in texts.filter(is_candidate).to_pylist()
        ]
        seconds = pc.replace_with_mask(
            pa.nulls(len(texts), pa.string()), is_candidate, pa.array(durations, pa.string())
        )
        return pc.coalesce(seconds, numbers), pc.if_else(seconds.is_valid(), SECONDS, units)
    return numbers, units


def _parse_seconds(text: str, decimal: str) -> str | None:
    if (match := _DURATION.fullmatch(text)) is None:
        return None
    days, sign, hours, minutes, seconds = (group or "0" for group in match.groups())
    clock = 3600 * int(hours) + 60 * int(minutes) + float(seconds)
    return repr(86400 * int(days) + (-clock if sign == "-" else clock)).replace(".", decimal)
