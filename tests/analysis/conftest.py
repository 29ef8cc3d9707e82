import pytest


@pytest.fixture
def without_pool(monkeypatch):
    """A sweep's simulated cells run in this process. Starting another takes longer than they do."""
    from psgd.analysis.sweeps.cell_runs import run_cell

    def one_by_one(cells, folder_of, processes, tick):
        return ((cell, run_cell(cell, folder_of(cell))) for cell in cells)

    monkeypatch.setattr("psgd.analysis.sweeps.running.run_in_parallel", one_by_one)


@pytest.fixture
def without_drawing(monkeypatch):
    """A report's figures are made but not drawn, which takes most of its time. The page has their legends."""

    def legends(picture, folder):
        return ", ".join(f"[{name}]" for axes in picture.figure.axes for name in axes.get_legend_handles_labels()[1])

    monkeypatch.setattr("psgd.analysis.reports.figure.Picture.save", legends)
