import pytest
import torch


@pytest.fixture(autouse=True)
def _make_torch_deterministic():
    torch.manual_seed(0)
    torch.set_num_threads(1)
