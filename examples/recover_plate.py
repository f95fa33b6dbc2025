"""Recovers a plate's starting temperatures from how it looks after its heat has spread.

python examples/recover_plate.py [PICTURE.png]
"""

import sys

import torch
from matplotlib.figure import Figure

import torch_naive_ops as tno

SIDE = 96
HEAT_STEPS = 40

device = "cuda" if torch.cuda.is_available() else "cpu"
y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE, device=device)] * 2, indexing="ij")
ring = (torch.hypot(x, y) - 0.7).abs() < 0.06
bars = (x.abs() < 0.35) & (y.abs() < 0.35) & (torch.cos(x * 30) > 0)
start = (ring | bars).float()
observed = tno.heat_steps(start, HEAT_STEPS)

guess = observed.clone().requires_grad_()
optimizer = tno.optim.Adam([guess], lr=0.05, betas=(0.98, 0.999))
for _ in range(400):
    optimizer.zero_grad()
    tno.mse_loss(tno.heat_steps(guess, HEAT_STEPS), observed, "sum").backward()
    optimizer.step()
    # Spreading erases fine detail, so many starts fit. Knowing their range rules out most.
    guess.detach().clamp_(0, 1)

plates = {"start": start, f"after {HEAT_STEPS} steps": observed, "recovered": guess.detach()}
errors = {title: float((plate - start).norm() / start.norm()) for title, plate in plates.items()}

figure = Figure(figsize=(9, 3.3), layout="constrained")
for axes, (title, plate) in zip(figure.subplots(1, 3), plates.items(), strict=True):
    axes.imshow(plate.cpu().numpy(), cmap="inferno", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
picture = sys.argv[1] if len(sys.argv) > 1 else "plate.png"
figure.savefig(picture)

_, before, after = errors.values()
print(f"Distance from the start: {before:.0%} as observed, {after:.0%} recovered. See {picture}.")
