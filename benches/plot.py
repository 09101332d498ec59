"""Draws the table of the benchmark's `curve` part, from standard input, into the file that is named."""

import csv
import sys

from matplotlib import pyplot

PANELS = {
    "tasks_per_second": ("A long queue: throughput", "tasks a second"),
    "burst_milliseconds": ("64 tasks: finishing time", "milliseconds"),
}
STYLES = [("#98a2b3", "s", 1.5), ("#d97706", "^", 1.5), ("#2563eb", "o", 2.5)]


def main() -> None:
    rows = list(csv.DictReader(sys.stdin))
    pyplot.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, panels = pyplot.subplots(1, 2, figsize=(9.5, 3.6), layout="constrained")
    for panel, (column, (title, unit)) in zip(panels, PANELS.items(), strict=True):
        settings = dict.fromkeys(row["setting"] for row in rows)
        for setting, (colour, marker, width) in zip(settings, STYLES, strict=True):
            own = [row for row in rows if row["setting"] == setting]
            lengths = [f"{int(row['microseconds']) / 1000:g}" for row in own]
            values = [float(row[column]) for row in own]
            panel.plot(lengths, values, label=setting, color=colour, marker=marker, linewidth=width, markersize=4)
        panel.set(title=title, xlabel="task length in milliseconds", ylabel=unit, yscale="log")
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.grid(axis="y", color="#e2e5ea")
    panels[0].legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
