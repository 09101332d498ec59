"""PyTorch data-parallel training over gloo, in a gang that goes on from its checkpoint after a rank is killed.

The checkpoint must be on storage that all nodes share.

    python examples/data_parallel.py /shared/checkpoint.pt
"""

import sys
from pathlib import Path

import billet

RANKS, EPOCHS, STEPS_PER_EPOCH, RESTARTS = 2, 20, 50, 3


class Trainer:
    def __init__(self, checkpoint: Path) -> None:
        import torch

        # The gang's variables tell each rank where the others are.
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        self.checkpoint, self.epoch = checkpoint, 0
        self.model = torch.nn.parallel.DistributedDataParallel(network)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.003)
        if checkpoint.exists():
            self.epoch, model, optimizer = torch.load(checkpoint)
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)

    def train_epoch(self) -> tuple[int, float]:
        """Returns the number of the epoch, and this rank's last loss."""
        import torch

        rank = torch.distributed.get_rank()
        random = torch.Generator().manual_seed(self.epoch * RANKS + rank)
        for _ in range(STEPS_PER_EPOCH):
            inputs = torch.randn(64, 8, generator=random)
            loss = (self.model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.epoch += 1
        if rank == 0:
            # The rename leaves a whole checkpoint, whenever the process is killed.
            new = self.checkpoint.with_suffix(".new")
            torch.save((self.epoch, self.model.state_dict(), self.optimizer.state_dict()), new)
            new.replace(self.checkpoint)
        return self.epoch, loss.item()

    def close(self) -> None:
        import torch

        torch.distributed.destroy_process_group()


def main(checkpoint: Path) -> None:
    with billet.connect() as cluster:
        gang = cluster.options(name="trainer", restarts=RESTARTS).gang(RANKS)
        with gang.actor(Trainer, checkpoint.absolute()) as ranks:
            epoch = failures = 0
            while epoch < EPOCHS:
                try:
                    epoch, loss = ranks.train_epoch().result()[0]
                    print(f"epoch {epoch}: loss {loss:.6f}", flush=True)
                # A rank may notice through gloo that another has gone, just before Billet does.
                except (billet.TaskError, RuntimeError) as error:
                    if (failures := failures + 1) > 2 * RESTARTS:
                        raise
                    print(f"trying again after: {error}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
