"""Formatting and escaping of text for messages and terminals."""

import re
import shlex
import sys
from collections.abc import Sequence

# Control characters, bidirectional overrides, and the surrogates of undecodable file names.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with each control character replaced by its escape sequence."""
    return _UNSAFE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quote_shell_argument(text: str) -> str:
    """Quote `text` as one argument for this platform's shell."""
    if sys.platform != "win32":
        return shlex.quote(text)
    # cmd.exe has no single quotes, and PowerShell parses unquoted commas as an array.
    return text if re.fullmatch(r"[\w./:=-]+", text) else '"' + text.replace('"', '""') + '"'


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` and count the rest, such as "A, B and 12 more"."""
    suffix = f" and {len(names) - max_count:,} more" if names[max_count:] else ""
    return ", ".join(names[:max_count]) + suffix
