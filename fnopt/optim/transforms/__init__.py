"""The optax transformations that fnopt's functions return, and the optimizers inside them."""

from fnopt.optim.transforms._combining import chain, from_state_dict, optimizer_from, partition
from fnopt.optim.transforms._factories import adam, adamax, adamw, muon, sgd
from fnopt.optim.transforms._optax import Optax
from fnopt.optim.transforms._optimizer import Optimizer, Stepper, take_step
from fnopt.optim.transforms._transform import (
    Chain,
    Transform,
    optimizer_of,
    step,
    transformation_of,
)
