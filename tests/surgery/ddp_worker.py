"""One process of the data-parallel tests. Usage: ddp_worker.py RANK OUTPUT_DIRECTORY."""

import itertools
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from surgery.models import MultiHeadModel, flatten_gradients, flatten_tensors, generate_batch

import mtl
from mtl.torch import Surgery

WORLD_SIZE = 2
METHODS = ["jgda", "pcgrad", "gradnorm", "upgrad", "db-mtl", "famo"]
DDP_OPTIONS = {
    "ddp": {},
    "find_unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}
# In "partial_labels", only rank 0 has labels for task 0.
SETUPS = ["unwrapped", *DDP_OPTIONS, "partial_labels"]
CASES = list(itertools.product(METHODS, [False, True], SETUPS))


class FeatureReturningModel(MultiHeadModel):
    """Returns the features after outputs that are not tensors or do not require a gradient."""

    def forward(self, x, y):
        return "not a tensor", y, super().forward(x, y), self.features


def select_shard(batch, rank):
    """Return the rows of `batch` for `rank`, or all rows if `rank` is None."""
    return batch if rank is None else batch.chunk(WORLD_SIZE)[rank]


def compute_physics_informed_gradients(use_features, rank=None):
    """Return the gradients of the trunk and the inputs for a loss on the input derivative."""
    model = MultiHeadModel()
    x = select_shard(generate_batch()[0], rank).clone().requires_grad_()
    features = model.trunk(x)
    output = model.heads[0](features)
    (derivative,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    losses = [output.square().mean(), derivative.square().mean()]
    Surgery("sum", model.trunk).backward(losses, features=features if use_features else None)
    return {"trunk": flatten_gradients(model.trunk), "inputs": x.grad}


def capture_error_message(call):
    """Return the message of the MtlError that `call` raises, or an empty string."""
    try:
        call()
    except mtl.MtlError as error:
        return str(error)
    return ""


def collect_fsdp_errors():
    """Return the error message of each combination of `Surgery` with FSDP."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    mesh = dist.init_device_mesh("cpu", (WORLD_SIZE,))
    sharded_model, sharded_trunk_model = MultiHeadModel(), MultiHeadModel()
    surgery_before_sharding = Surgery("jgda", sharded_model.trunk)
    fully_shard(sharded_model, mesh=mesh)
    fully_shard(sharded_trunk_model.trunk, mesh=mesh, reshard_after_forward=True)
    wrapped_model = FullyShardedDataParallel(MultiHeadModel(), device_id=torch.device("cpu"))
    x, y = generate_batch()
    calls = [
        lambda: Surgery("jgda", sharded_model.trunk),
        lambda: surgery_before_sharding.backward(sharded_model(x, y)),
        lambda: Surgery("jgda").backward(
            sharded_trunk_model(x, y), features=sharded_trunk_model.features
        ),
        lambda: Surgery("famo").backward(wrapped_model(x, y)),
    ]
    return [capture_error_message(call) for call in calls]


def train_model(method, use_features, setup, rank=None):
    """Return the parameters after training on the shard of `rank`, or on full batches if None."""
    model = wrapped_model = FeatureReturningModel()
    if rank is not None and setup in DDP_OPTIONS:
        wrapped_model = torch.nn.parallel.DistributedDataParallel(model, **DDP_OPTIONS[setup])
    has_partial_labels = setup == "partial_labels"
    surgery = Surgery(method, model.trunk, specific=model.heads if has_partial_labels else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(3):
        x, y = (select_shard(tensor, rank) for tensor in generate_batch(seed))
        *_, losses, features = wrapped_model(x, y)
        if has_partial_labels and rank is None:
            losses[0] = (model.heads[0](model.features)[:8, 0] - y[:8, 0]).square().sum() / 16
        elif has_partial_labels and rank == 1:
            losses[0] = None
        optimizer.zero_grad()
        surgery.backward(losses, features=features if use_features else None)
        optimizer.step()
        if not has_partial_labels:
            with torch.no_grad():
                *_, losses_after_step, _ = model(x, y)
                surgery.after_step(losses_after_step)
    return flatten_tensors(model.parameters()).detach()


def main(rank, output_directory):
    torch.set_num_threads(1)
    store_uri = (output_directory / "store").as_uri()
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", store_uri, timeout, world_size=WORLD_SIZE, rank=rank)
    results = {case: train_model(*case, rank) for case in CASES}

    model = MultiHeadModel()
    losses = model.compute_losses()
    if rank == 0:
        losses[2] = None
    surgery = Surgery("jgda", model.trunk)
    results["mismatch_error"] = capture_error_message(lambda: surgery.backward(losses))

    Surgery("jgda", model.trunk, distributed=False).backward(model.compute_losses(rank))
    results["local_gradient"] = model.trunk[0].weight.grad
    results["physics_informed"] = {
        use_features: compute_physics_informed_gradients(use_features, rank)
        for use_features in (False, True)
    }
    results["fsdp_errors"] = collect_fsdp_errors()
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
