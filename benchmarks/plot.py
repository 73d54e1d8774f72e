"""Draws the headline tables as bars."""

from matplotlib.figure import Figure

# suite: (title, the column that names a row, the column of ratios)
PANELS = {
    "float32": ("One call, against FlexAttention", "mask", "against flex"),
    "training": ("Forward plus backward, against SDPA", "mask", "speed-up"),
    "models": ("Whole models, against the faster\nof eager and Inductor", "model", "against the faster"),
}


def save_plot(tables, caption, path):
    """Needs a table for each of PANELS."""
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplot_mosaic([["float32", "models"], ["training", "models"]], height_ratios=[5, 3])
    for suite, (title, label, column) in PANELS.items():
        rows, axes = tables[suite], panels[suite]
        bars = axes.barh([row[label] for row in rows], [float(row[column].removesuffix("x")) for row in rows], 0.7)
        axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(title, fontsize=10, loc="left", fontweight="bold")
        axes.set_xticks([1], ["1x"])
        axes.margins(x=0.15, y=0.02)
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.supxlabel(f"attnpass's speed-up in float32, planning included. {caption}", fontsize=9)
    figure.savefig(path, dpi=110)
