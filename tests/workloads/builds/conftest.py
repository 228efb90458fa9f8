import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler(recwarn):
    """Also keeps the deprecation warnings of torch.ao and the tracing exporter out of the summary."""
    torch.compiler.reset()
