"""For the tests that need an NVIDIA GPU."""

import pytest

from pipeline.errors import PipelineError
from pipeline.kernels.cuda.card import own_card


def skip_without_one():
    """At the top of a module, before anything imports CuPy."""
    try:
        own_card()
    except PipelineError as error:
        pytest.skip(f"no GPU: {error}", allow_module_level=True)
