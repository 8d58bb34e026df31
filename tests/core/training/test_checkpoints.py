from pathlib import Path

import numpy as np
import pytest

import hwctl
from hwctl.core.support.file_access import FileAccessLog
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint, read_checkpoint, write_checkpoint


def test_equal_checkpoints_have_identical_bytes():
    arrays = {"weights": np.arange(3, dtype=np.float32), "counts": np.arange(2)}
    distinct_contents = set()
    for _ in range(30):
        write_checkpoint(Path("checkpoint"), arrays, "agent é")
        distinct_contents.add(Path("checkpoint").read_bytes())
    assert len(distinct_contents) == 1
    np.testing.assert_equal(read_checkpoint(Path("checkpoint"), "agent é").arrays, arrays)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "short is empty"),
        (b"\n", "short is not a checkpoint"),
        (b"{}", "short is not a checkpoint"),
        (b"1,2\n", "short is not a checkpoint"),
        (b"1,2,3\n", "short is not a checkpoint"),
        (b"\x40\0\0\0\0", "short is truncated"),
    ],
)
def test_short_file_is_truncated_only_if_it_has_safetensors_prefix(content, message):
    Path("short").write_bytes(content)
    with pytest.raises(hwctl.InputError, match=message):
        read_checkpoint(Path("short"), "agent")


@pytest.mark.parametrize(("dtype", "item_size_bytes"), [("BF16", 2), ("F8_E4M3", 1)])
def test_dtype_that_numpy_lacks_is_rejected(dtype, item_size_bytes):
    header = (
        '{"__metadata__": {"format": "1", "purpose": "agent"},'
        f'"bias": {{"dtype": "{dtype}", "shape": [1], "data_offsets": [0, {item_size_bytes}]}}}}'
    )
    Path("checkpoint").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(item_size_bytes))
    with pytest.raises(
        hwctl.InputError, match=f'checkpoint is damaged: array "bias" has the unsupported dtype {dtype}'
    ):
        read_checkpoint(Path("checkpoint"), "agent")


def test_derived_dimension_must_match_first_use():
    width_dimension = Dimension("width")
    specs = {
        "first": ArraySpec((width_dimension,), np.float64),
        "second": ArraySpec((width_dimension * 2 + 1,), np.float64),
    }
    Checkpoint(Path("file"), {"first": np.zeros(3), "second": np.zeros(7)}).check_arrays(specs)
    with pytest.raises(hwctl.InputError) as exception_info:
        Checkpoint(Path("file"), {"first": np.zeros(3), "second": np.zeros(8)}).check_arrays(specs)
    assert str(exception_info.value) == (
        'file is damaged: array "second" has shape (8,); expected axis 0 to have length 7, '
        'to match the width of array "first"'
    )


def test_reading_checkpoint_is_recorded_as_file_dependency():
    write_checkpoint(Path("table"), {}, "agent")
    with FileAccessLog() as access_log:
        read_checkpoint(Path("table"), "agent")
    assert [Path(path).name for path in access_log.versions] == ["table"]
