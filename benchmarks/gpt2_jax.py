"""This model has moved to tests/interop."""

from tests.interop.gpt2_jax import *  # noqa: F403
