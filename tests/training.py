"""Run OLMo-core's own Trainer on a CPU, in this process or on several ranks."""

import json
import os
import shutil
import socket
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, OLMoDDPOptimizerConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback, CheckpointerCallback, ConfigSaverCallback
from olmo_core.train.train_module import (
    OLMoDDPTrainModuleConfig,
    TransformerDataParallelConfig,
    TransformerExpertParallelConfig,
    TransformerTrainModuleConfig,
)

from olmo_hybrid_ref import torch_kernels
from tests.support import ROOT


def on_ranks(count, *arguments):
    """Run `tests.ranks` with these arguments on `count` ranks, over the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    subprocess.run(
        [sys.executable, *launcher, "-m", "tests.ranks", *arguments],
        cwd=ROOT,
        env=env,
        check=True,
        timeout=600,
    )


def weights_at_start(step, work):
    """Train for one step with `load_path=step`, and return the weights that training began with."""
    weights = {}

    class Snapshot(Callback):
        def pre_train(self):
            state = self.trainer.train_module.model.state_dict()
            for name, value in state.items():
                weights[name] = get_full_tensor(value).clone()

    _fit(step, work, 1, snapshot=Snapshot())
    return weights


def train(step, work, steps):
    """Train from `step`, and save every step in `work / "saves"`."""
    saver = ConfigSaverCallback()
    saver._config = json.loads((step / "config.json").read_text())
    checkpointer = CheckpointerCallback(save_interval=1, pre_train_checkpoint=False)
    _fit(step, work, steps, config_saver=saver, checkpointer=checkpointer)


def _fit(step, work, steps, **callbacks):
    config = json.loads((step / "config.json").read_text())
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks == 1 or dist.get_rank() == 0:
        work.mkdir(exist_ok=True)
        np.arange(400, dtype=np.uint16).tofile(work / "tokens.npy")
    if ranks > 1:
        dist.barrier()
    tokenizer = TokenizerConfig.from_dict(config["dataset"]["tokenizer"])
    dataset = NumpyFSLDatasetConfig(
        paths=[str(work / "tokens.npy")],
        sequence_length=16,
        tokenizer=tokenizer,
        work_dir=str(work / "cache"),
    )
    with torch_kernels():
        module = TransformerTrainModuleConfig(
            rank_microbatch_size=16,
            max_sequence_length=16,
            optim=AdamWConfig(),
            dp_config=TransformerDataParallelConfig(name="fsdp") if ranks > 1 else None,
        ).build(
            TransformerConfig.from_dict(config["model"]).build(init_device="meta"),
            torch.device("cpu"),
        )
        loader = NumpyDataLoaderConfig(global_batch_size=16 * ranks, seed=0).build(
            dataset.build(), dp_process_group=module.dp_process_group
        )
        trainer = TrainerConfig(
            save_folder=str(work / "saves"), load_path=str(step), max_duration=Duration.steps(steps)
        )
        trainer.with_callbacks(callbacks).build(module, loader).fit()


def load_and_save_with_ddp(step, out, expert_degree):
    """Load a step in OLMoDDPTrainModule and save it again, with experts over this many ranks."""
    config = json.loads((step / "config.json").read_text())
    original_type = torch.Tensor.type

    def type_with_cuda_name(self, *args, **kwargs):
        # The optimizer knows a parameter's type only by its CUDA name.
        result = original_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    with torch_kernels(), patch.object(torch.Tensor, "type", type_with_cuda_name):
        module = OLMoDDPTrainModuleConfig(
            rank_microbatch_size=16,
            max_sequence_length=16,
            optim=OLMoDDPOptimizerConfig(),
            dp_config=TransformerDataParallelConfig(name="ddp"),
            ep_config=TransformerExpertParallelConfig(expert_degree) if expert_degree > 1 else None,
        ).build(
            TransformerConfig.from_dict(config["model"]).build(init_device="meta"),
            torch.device("cpu"),
        )
        # The Trainer also passes None for a folder that has no trainer state.
        module.load_state_dict_direct(step / "model_and_optim", load_optim_state=None)
        module.save_state_dict_direct(out / "model_and_optim")
    if dist.get_rank() == 0:
        shutil.copy(step / "config.json", out)
