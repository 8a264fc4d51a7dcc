"""The GPU is about 15% busy, and pin_memory changes nothing.

The blanks in the timeline are the device waiting for the loader, which reads each batch from
slow storage in the training process. The fix is workers, so that several reads wait at once.
"""

import time
import warnings

import hardware
import torch
from torch.utils.data import DataLoader

STEP_S = 0.04
READ_S = 0.25

# Workers that only wait need no core of their own.
warnings.filterwarnings("ignore", "This DataLoader will create")

if __name__ == "__main__":
    args = hardware.options(__doc__, seconds=40)
    device = hardware.pick_device(args.device, "sim" if hardware.can_simulate() else "cpu")
    rows, width = hardware.batch_shape(device, STEP_S)
    loader = DataLoader(
        hardware.Batches(args.seconds / READ_S / 2, rows, READ_S),
        batch_size=None,
        pin_memory=device.type == "cuda",
        num_workers=8 if args.fix else 0,
        persistent_workers=args.fix,
    )
    model = hardware.network(width).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    criterion = torch.nn.CrossEntropyLoss()

    for epoch in (1, 2):
        began = time.perf_counter()
        for inputs, labels in loader:
            inputs, labels = inputs.to(device), labels.to(device)
            criterion(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: {len(loader) / (time.perf_counter() - began):.1f} batches a second")
