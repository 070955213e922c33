"""Figures with as many digits as a reader can use."""


def microseconds(time_us: float) -> str:
    """Without the unit, for columns of them."""
    return f"{time_us:,.{2 if time_us < 9.995 else 1 if time_us < 999.95 else 0}f}"


def size(size_bytes: float) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):,.1f} {unit}"
    return f"{size_bytes:.0f} B"


def scaled(value: float, unit: str) -> str:
    """Three digits and a decimal prefix: "1.85 GFLOP"."""
    for prefix, power in (("E", 18), ("P", 15), ("T", 12), ("G", 9), ("M", 6), ("k", 3)):
        if value >= 0.9995 * 10**power:
            return f"{value / 10**power:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
