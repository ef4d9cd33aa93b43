"""File formats. `files` defines `read` and `write`, and `formats` lists each format's module.

Reading: a format's module yields `Frame`s, `frame_selection` loads those requested, and `assembly`
combines them into a `Packing`. Writing: `configuration` splits a `Packing` into `Configuration`s
of plain arrays, which a format's module stores.
"""
