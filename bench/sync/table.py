"""A case's figures as text, with tables in Markdown."""

from harness import MIB

from .figures import Figures, Spread, Timing
from .memory import GIB

STAGES = ("ingest", "round", "commit", "transfer", "load", "verify")


def _text(spread: Spread, digits: int, unit: float = 1) -> str:
    median, low, high = (f"{x / unit:.{digits}f}" for x in (spread.median, spread.low, spread.high))
    return f"{median} ({low} to {high})"


def _table(heads: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    lines = [heads, ["-" * width for width in widths], *rows] if rows else []
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _setting(timing: Timing) -> str:
    if timing.stage_shares:
        return "defaults"
    setting = timing.setting
    words = [
        f"{setting.threads} thread{'s' * (setting.threads > 1)}",
        f"{setting.bucket // MIB} MiB" if setting.bucket else "",
        "" if setting.overlap else "no overlap",
    ]
    return ", ".join(filter(None, words))


def _timings(figures: Figures) -> str:
    heads = ["contender", "ms, median (quartiles)", "times the floor", "rounds", "setting"]
    rows = [
        [name, _text(t.seconds, 1, 1e-3), _text(t.of_floor, 1), str(len(t.rounds)), _setting(t)]
        for name, t in figures.timings.items()
    ]
    return _table(heads, rows)


def _stages(figures: Figures) -> str:
    rows = [
        [name, *(f"{timing.stage_shares.get(stage, 0):.0%}" for stage in STAGES)]
        for name, timing in figures.timings.items()
        if timing.stage_shares
    ]
    return _table(["share of the time", STAGES[0], "of which round", *STAGES[2:]], rows)


def _comparisons(figures: Figures) -> str:
    rows = []
    for one in figures.comparisons:
        for form, speedup in one.speedups.items():
            verdict = ""
            if one.target is not None:
                short = "MISSED" if one.missed else "not judged"
                verdict = f"{one.target:g}, {'met' if speedup.median >= one.target else short}"
            rows.append([one.baseline, form, _text(speedup, 2), verdict])
    return _table(["against", "form", "times as fast", "target"], rows)


def _floor(figures: Figures) -> str:
    if figures.bandwidth is None:
        return ""
    return (
        f"A copy reads and writes {_text(figures.bandwidth, 1, 1e9)} GB/s. The floor is "
        f"{figures.floor_bytes // figures.weights} bytes a weight, or "
        f"{1000 * figures.floor_bytes / figures.bandwidth.median:.1f} ms. "
        f"The case took {figures.memory / GIB:.1f} GiB."
    )


def text_of(figures: Figures) -> str:
    receivers = f"{figures.receivers} receiver{'s' * (figures.receivers > 1)}"
    parts = [
        f"## {figures.scale:g}x, {figures.weights:,} weights, {receivers}",
        _floor(figures),
        _timings(figures),
        _stages(figures),
        _comparisons(figures),
        "\n".join(f"Skipped {name}: {why}." for name, why in figures.skipped.items()),
    ]
    return "\n\n".join(filter(None, parts))
