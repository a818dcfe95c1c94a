"""Text that is safe to write to a terminal, even if it contains names from files."""

import re
import sys

# C0 except newline, DEL, C1, bidirectional overrides, and the surrogates that stand for undecodable bytes in paths.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Return `text` with each control character, except newline, replaced by its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line(text: str) -> str:
    """Return `text` as one line: like `escape_controls`, but newlines are escaped too."""
    return escape_controls(text).replace("\n", r"\n")


def print_message(message: object) -> None:
    """Print `message` to stderr, with its control characters escaped."""
    print(escape_controls(str(message)), file=sys.stderr, flush=True)
