"""Two real ranks over gloo on loopback."""

import socket
import sys

from support.jobs import run_job

WRAPPERS = """
    import contextlib, torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader, DistributedSampler

    torch.distributed.init_process_group("gloo")
    data = torch.randn(32, 4)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(loader, 1):
        with model.no_sync() if step % 4 else contextlib.nullcontext():
            model(x).sum().backward()
        if step % 4 == 0:
            optimizer.step()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in loader:
        model(x).sum().backward()
        optimizer.step()

    import torch.distributed.checkpoint
    torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id="saved")
    torch.distributed.destroy_process_group()
"""
LIGHTNING = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
        enable_progress_bar=False, enable_checkpointing=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(16, 4), 2))
    assert trainer.global_step == 8
"""


def counts(job):
    assert job.exit_code == 0, job.stderr
    return {
        rank["rank"]: [(loop["steps"], loop["optimizer_steps"]) for loop in rank["loops"]]
        for rank in job.report["ranks"]
    }


def test_ddp_with_no_sync_then_fsdp(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        options = ("--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}")
    launcher = ("--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options)
    job = run_job(tmp_path, WRAPPERS, launcher=launcher)
    assert counts(job) == {rank: [(8, 2), (8, 8)] for rank in (0, 1)}
    assert all("checkpoint" in rank["phases"] for rank in job.report["ranks"])


def test_lightning_relaunches_the_script(tmp_path):
    assert counts(run_job(tmp_path, LIGHTNING)) == {0: [(8, 8)], 1: [(8, 8)]}
