"""Jobs that run under torchrun, on several CPU ranks.

python -m tests.ranks save STEP OUT    save STEP's model sharded in several ways
python -m tests.ranks train STEP OUT   start the Trainer from STEP, and save its first weights
python -m tests.ranks ddp STEP OUT     load STEP in OLMoDDPTrainModule and save it, in several ways
python -m tests.ranks plans FOLDER OUT run FOLDER's exports with tensor and pipeline parallelism
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from olmo_hybrid_ref import load_model

# The shape of the device mesh for each kind of parallelism.
LAYOUTS = {"fsdp": (4,), "hsdp": (2, 2), "tp": (4,), "fsdp-tp": (2, 2)}


def save(step, out):
    for name, shape in LAYOUTS.items():
        dim_names = ("outer", "inner") if len(shape) == 2 else ("inner",)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=dim_names)
        model = load_model(step).requires_grad_(True)
        if "tp" in name:
            styles = {"w1": ColwiseParallel(), "w3": ColwiseParallel(), "w2": RowwiseParallel()}
            for block in model.blocks.values():
                parallelize_module(block.feed_forward, mesh["inner"], styles)
        if name != "tp":
            fully_shard(model, mesh=mesh["outer"] if name == "fsdp-tp" else mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, foreach=False)
        save_model_and_optim_state(out / name / "model_and_optim", model, optimizer, thread_count=2)
        if dist.get_rank() == 0:
            shutil.copy(step / "config.json", out / name)


def train(step, out):
    from tests.training import weights_at_start

    state = weights_at_start(step, out)
    if dist.get_rank() == 0:
        torch.save(state, out / "state.pt")


def ddp(step, out):
    from tests.training import load_and_save_with_ddp

    for degree in (1, 2):
        load_and_save_with_ddp(step, out / f"experts-on-{degree}", degree)


def plans(folder, out):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    ids = torch.load(folder / "input_ids.pt")
    results = {}
    for export in sorted(path.parent for path in folder.glob("*/config.json")):
        result = results[export.name] = {}
        for plan in ("pp_size", "tp_size"):
            model = AutoModelForCausalLM.from_pretrained(
                export, trust_remote_code=True, distributed_config=DistributedConfig(**{plan: 2})
            )
            with torch.no_grad():
                prompt = model(ids[:, :-1], use_cache=True)
                last = model(ids[:, -1:], torch.ones_like(ids), cache=prompt.cache, use_cache=True)
            shards = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
            result[plan] = {
                "logits": torch.cat([prompt.logits, last.logits], dim=1),
                "local_parameters": sum(shard.numel() for shard in shards),
            }
        # This is the tensor-parallel model. transformers' pipeline has no backward pass.
        model(ids, labels=ids).loss.backward()
        result["gradients"] = {
            name: p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
            for name, p in model.named_parameters()
        }
    if dist.get_rank() == 0:
        torch.save(results, out)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    jobs = {"save": save, "train": train, "ddp": ddp, "plans": plans}
    jobs[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    dist.destroy_process_group()
