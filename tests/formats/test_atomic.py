import pytest

from widemargin.formats.atomic import open_atomic


def test_interrupted_write_leaves_the_destination_unchanged(tmp_path):
    (path := tmp_path / "model.wm").write_bytes(b"original")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as stream:
        stream.write(b"partial")
        stream.flush()
        assert path.read_bytes() == b"original"
        raise KeyboardInterrupt
    assert path.read_bytes() == b"original" and list(tmp_path.iterdir()) == [path]
