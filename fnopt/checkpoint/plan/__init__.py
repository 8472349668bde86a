"""Decides what a save writes and what a load reads. No I/O."""

from fnopt.checkpoint.plan._load import (
    Fill,
    LoadPlanner,
    choose,
    plan_all,
    plan_into,
    prefix_hint,
    renamed,
    unpaired_code_errors,
    with_saved_containers,
)
from fnopt.checkpoint.plan._save import (
    GlobalPlan,
    LocalPlan,
    SavePlanner,
    describe,
    global_plan,
    local_plan,
    writes_by_process,
)
from fnopt.checkpoint.plan._targets import Buffers, Target, build, wanted_chunks
