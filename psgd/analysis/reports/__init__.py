"""report.html and its figures, made from saved rows alone."""
