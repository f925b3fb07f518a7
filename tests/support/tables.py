"""Formats figures for the manual's tables."""


def table(header, rows):
    """Returns a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def number(value, form=".2f"):
    """Returns a number with a true minus sign, or empty text for None."""
    return "" if value is None else format(value, form.replace(".", "z.")).replace("-", "−")


def within(value, interval, form=".2f"):
    """Returns a number, followed by its interval if it has one."""
    return number(value, form) + (f" ({' to '.join(number(end, form) for end in interval)})" if interval else "")
