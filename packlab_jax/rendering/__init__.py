"""Tables, CSV, HTML and figures of plain arrays."""
