"""Pairs each flag with its value. What a flag means, and its value's type, is the parser's job."""

from collections.abc import Sequence

Flag = tuple[str, str | None]


def split_arguments(args: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Return the plain words, and the flags, written `--flag value` or `--flag=value`."""
    words: list[str] = []
    flags: list[Flag] = []
    remaining = list(reversed(args))
    while remaining:
        word = remaining.pop()
        flag, equals, value = word.partition("=")
        if word == "--":
            return [*words, *reversed(remaining)], flags
        if not flag.startswith("-"):
            words.append(word)
        elif equals:
            flags.append((flag, value))
        elif remaining and not remaining[-1].startswith("--") and remaining[-1] not in ("-c", "-h"):
            flags.append((flag, remaining.pop()))
        else:
            flags.append((flag, None))
    return words, flags


def as_argument(flag: str, value: str | None) -> str:
    return flag if value is None else f"{flag}={value}"
