"""What to tell a reader who sees a measured figure above its limit."""


def beyond_limit(found: float, least: float, limit: float) -> str:
    """A sentence without its full stop, or nothing. `least` is the lower end of the figure's range."""
    if least > limit:
        return (
            "That whole range is above the limit. The best of many attacks can be so lucky, but have"
            " it looked into"
        )
    if found > limit:
        return (
            "That does not contradict the limit: a count on few rows is rough, and its range includes"
            " the limit"
        )
    return ""
