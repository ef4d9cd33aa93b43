import pytest

import packlab_jax as pj


@pytest.fixture
def read_text(tmp_path):
    """A function that saves text under a file name, and returns `pj.read` of that file."""

    def write_and_read(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return pj.read(tmp_path / name, **options)

    return write_and_read
