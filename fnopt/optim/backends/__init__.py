"""The ways to compute a step, the C++ kernel and XLA, and the choice between them."""

from fnopt.optim.backends._dispatch import squares, step
from fnopt.optim.backends._kernel import LEAVES_PER_CALL, kernel_status
from fnopt.optim.backends._leaf import Pack, Scalars, StepKind, no_update
