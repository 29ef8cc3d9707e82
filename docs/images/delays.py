"""Draw delays.png, beside this file, from a simulated run with a straggler: python docs/images/delays.py"""

import tempfile
from pathlib import Path

import psgd
from psgd.analysis.reports.figure import panels, styled
from psgd.analysis.reports.run_figures import draw_delays, draw_timeline

with tempfile.TemporaryDirectory() as folder, styled():
    times = [0.01, 0.011, 0.012, 0.013, 0.014, 0.05]
    run = psgd.train("digits", simulate=True, workers=6, worker_time=times, max_delay=16, out=folder, quiet=True)
    figure, (timeline, histogram) = panels(2, height=2.6)
    draw_timeline(timeline, run)
    draw_delays(histogram, run.ledger.delay.to_numpy(), run.config["options"]["max_delay"])
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
