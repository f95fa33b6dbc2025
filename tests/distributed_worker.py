"""One process of a torchrun job: trains on its share of the data, and saves the parameters."""

import os
import sys
from pathlib import Path

import torch
from small_model import converted_autoencoder, images, train
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import torch_naive_ops as tno

STEPS = 4


def main(device, folder):
    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = distributed.FileStore(str(folder / "store"), processes)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=processes)
    model = DistributedDataParallel(converted_autoencoder(device))
    train(model, tno.optim.Adam(model.parameters()), [images(device, seed=rank)], STEPS)
    torch.save(model.module.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
