"""The optax transformations that fnopt's functions return."""

from fnopt.optim.transforms._chain import Chain, chain, require_step
from fnopt.optim.transforms._factories import adam, adamax, adamw, from_state_dict, muon, sgd
from fnopt.optim.transforms._transform import Transform, transform
