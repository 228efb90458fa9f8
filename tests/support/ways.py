"""Each way of comparing two sides, as one call."""

import divergence
from divergence import commands
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec, Training
from tests.support.faults import FAULTY

WAYS = ["compare", "against", "diff", "light diff"]


def record(path, model, batch, side="cpu", light=False, steps=None, **job):
    job = Job(**job, training=Training(steps) if isinstance(steps, int) else steps)
    return commands.record_side(
        commands.Request(path), Live(model, batch), job, SideSpec.parse(side), light, 0
    )


def compared(way, folder, cloud, laptop=None, sides=("cpu", FAULTY), allow=(), **job):
    """`cloud` and `laptop` are each a model and its batch. By default, both sides run the first."""
    laptop = laptop or cloud
    if way == "compare":
        return divergence.compare(*cloud, devices=sides, allow=allow, **job)
    record(folder / "a.h5", *cloud, sides[0], "light" in way, **job)
    if "against" in way:
        batch = laptop[1] if job.get("steps") else None  # a trace holds the batch of its first step only
        return divergence.compare(laptop[0], batch, against=folder / "a.h5", device=sides[1], allow=allow)
    record(folder / "b.h5", *laptop, sides[1], "light" in way, **job)
    return divergence.diff(folder / "a.h5", folder / "b.h5", allow=allow)
