"""The stored results of a run or an analysis: JSON, CSV, GSD and an HTML report."""
