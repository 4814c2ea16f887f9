"""What rows show of a model's columns: for a training's summary, `eval`, the report and servers."""
