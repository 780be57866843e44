"""The two plots of the docs."""

import contextlib
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.servers import NAMES
from benchmarks.stored import PEERS, Results
from benchmarks.suites.accel import CAPACITY, LOADS, TARGET_MS

# Colours that readers with colour blindness can tell apart; the markers differ too.
_LOOKS = {
    "corkserve": ("#D55E00", "o"),
    "bentoml": ("#CC79A7", "s"),
    "mosec": ("#0072B2", "^"),
    "triton": ("#009E73", "D"),
    "litserve": ("#8C7B2F", "v"),
}
_GREY = "#6B7280"
_STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "grid.color": "#E5E7EB",
    "legend.frameon": False,
    "savefig.dpi": 150,
}
_MODEL = "Simulated accelerator: 20 ms a batch + 1 ms a row, at most 32 rows"


@mpl.rc_context(_STYLE)
def goodput(results: Results, path: Path) -> None:
    figure = _figure(f"Answers within {TARGET_MS} ms as the load rises", width=10.5)
    panels = figure.subplots(1, 2, sharey=True)
    _goodput_panel(panels[0], results, " untuned", "Every server with only a latency limit set")
    _goodput_panel(panels[1], results, "", "Peers tuned for each load; corkserve unchanged")
    panels[0].set_ylabel("Goodput (requests/s)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path)


@mpl.rc_context(_STYLE)
def cost_curve(results: Results, path: Path) -> None:
    run = results.rows["cost_curve"]["corkserve"]["runs"][-1]
    figure = _figure("What the dispatcher learned about its model", width=7.5)
    axes = figure.subplots()
    axes.scatter(
        run["batch_rows"],
        run["batch_ms"],
        s=42,
        color="#0072B2",
        alpha=0.45,
        linewidths=0,
        zorder=3,
        label=f"{len(run['batch_ms'])} batches, timed inside the model",
    )
    fixed_ms, per_row_ms = run["fixed_ms"], run["per_row_ms"]
    axes.plot(
        [0, 32],
        [fixed_ms, fixed_ms + 32 * per_row_ms],
        color=_LOOKS["corkserve"][0],
        linewidth=2,
        label=f"Learned: {fixed_ms:.1f} ms + {per_row_ms:.2f} ms a row",
    )
    axes.set(xlabel="Rows in the batch", ylabel="Batch time (ms)", xticks=range(0, 33, 4))
    axes.set(xlim=(0, 33), ylim=(0, None))
    axes.legend(loc="lower right")
    figure.savefig(path)


def _figure(title: str, width: float) -> Figure:
    figure = Figure(figsize=(width, 5), layout="constrained")
    figure.get_layout_engine().set(rect=(0.005, 0.005, 0.99, 0.86))
    figure.text(0.012, 0.945, title, fontsize=15, fontweight="bold")
    figure.text(0.012, 0.897, _MODEL, color=_GREY)
    return figure


def _goodput_panel(axes: Axes, results: Results, variant: str, title: str) -> None:
    limit = [0, CAPACITY, CAPACITY]
    axes.plot(
        [0, 1, max(LOADS)],
        limit,
        color=_GREY,
        linestyle=(0, (3, 3)),
        linewidth=1,
        label="Model's limit",
    )
    for server in ["corkserve", *PEERS]:
        is_ours = server == "corkserve"
        who = server if is_ours else server + variant
        with contextlib.suppress(LookupError):
            loads = [
                results.median(f"load_{share}", "offered_per_s", who) / CAPACITY for share in LOADS
            ]
            goodputs = [results.median(f"load_{share}", "goodput", who) for share in LOADS]
            colour, marker = _LOOKS[server]
            axes.plot(
                loads,
                goodputs,
                color=colour,
                marker=marker,
                label=NAMES[server],
                clip_on=False,
                linewidth=4 if is_ours else 1.5,
                markersize=10 if is_ours else 5,
                zorder=3 if is_ours else 4,
            )
    axes.set(title=title, xlabel=f"Offered load (1x is capacity, {CAPACITY:.0f} requests/s)")
    axes.set(xlim=(0, max(LOADS) + 0.1), ylim=(0, CAPACITY * 1.08))
    axes.xaxis.set_major_formatter("{x:g}x")
