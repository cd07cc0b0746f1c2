import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On a busy machine, more threads make small products many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
