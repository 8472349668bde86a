"""A run's folder of steps: which are sound, and which to keep."""

from fnopt.checkpoint.run._retention import Metrics, Retention, Step
from fnopt.checkpoint.run._steps import ATTEMPTS, Run, encode_step
