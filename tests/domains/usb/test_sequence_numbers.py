import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.domains.usb.host.sequence_numbers import SequenceChecker, generate_numbered_stream
from hwctl.domains.usb.types import CounterFormat

BLOCK_BYTES = 12


def test_numbered_stream_matches_struct_pack():
    assert generate_numbered_stream(CounterFormat(), 6, 100) == struct.pack("<27I", *range(27))[6:106]
    big_endian_format = CounterFormat(size_bytes=2, block_bytes=5, byte_order="big")
    assert generate_numbered_stream(big_endian_format, 5 * 65535, 10) == struct.pack(">H3xH3x", 65535, 0)


@given(
    counter_bytes=st.sampled_from([1, 2, 4, 8]),
    gap_block_index=st.integers(1, 300),
    gap_block_count=st.integers(0, 200),
    chunk_bytes=st.integers(1, 99),
)
def test_checker_locates_gap_for_any_chunk_size(counter_bytes, gap_block_index, gap_block_count, chunk_bytes):
    counter_format = CounterFormat(counter_bytes, BLOCK_BYTES)
    gap_offset = BLOCK_BYTES * gap_block_index
    gap_bytes = BLOCK_BYTES * gap_block_count
    stream_data = generate_numbered_stream(counter_format, 0, gap_offset)
    stream_data += generate_numbered_stream(counter_format, gap_offset + gap_bytes, 1200)
    checker = SequenceChecker(counter_format)
    check_results = [
        checker.check(stream_data[offset : offset + chunk_bytes], offset)
        for offset in range(0, len(stream_data), chunk_bytes)
    ]
    expected_gaps = [(gap_offset, gap_bytes)] if gap_bytes else []
    assert [gap for gap in check_results if gap] == expected_gaps
    assert checker.verified_bytes == len(stream_data) - BLOCK_BYTES * len(expected_gaps)


@pytest.mark.parametrize("sequence_numbers", [(5, 6, 6, 7), (5, 6, 0, 1)])
def test_repeated_or_decreasing_number_is_gap_of_unknown_size(sequence_numbers):
    assert SequenceChecker(CounterFormat()).check(struct.pack("<4I", *sequence_numbers), 0) == (8, 0)
