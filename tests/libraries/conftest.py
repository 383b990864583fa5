import pytest

from libraries.reference import Reference


@pytest.fixture(scope="session")
def reference():
    with Reference() as process:
        yield process


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A folder with a tiny random Llama and a tokenizer for it, as a hub would hold them."""
    from libraries.architectures import save_tiny_llama

    folder = tmp_path_factory.mktemp("llama")
    save_tiny_llama(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def forget_accelerate_state():
    """accelerate settles on one precision for a process."""
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
