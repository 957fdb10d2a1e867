"""Makes untrusted text harmless. Cheap to import."""

import re

LOG_COMMAND = re.compile(r"^(\s*:)(?=:)|(##)(?=(?:vso)?\[)")
"""GitHub's runner obeys a line of the log that starts with `::` or holds `##[`, and Azure's one with `##vso[`."""


def plain(text: str) -> str:
    """Spell out control characters, since node names and runtimes' messages are untrusted."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def for_terminal(text: str) -> str:
    """Untrusted text, made harmless to a terminal and to a CI runner."""
    return LOG_COMMAND.sub(r"\g<0>\\", plain(text))
