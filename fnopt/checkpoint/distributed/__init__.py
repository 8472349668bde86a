"""What the processes of a job tell each other."""

from fnopt.checkpoint.distributed._exchange import Call, Exchange, client, post, release, wait_for
from fnopt.checkpoint.distributed._messages import PlanMessages
