"""Skip batches with a non-finite loss in an image model whose batch norm has already seen them."""

import torch
from torch import nn

torch.manual_seed(14)
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
images = torch.rand(25, 8, 1, 8, 8)
images[11, 5] = 0.0  # a blank scan
labels = (images[:, :, 0, :4].mean((2, 3)) > 0.5).long()


def normalise(batch):
    return batch / batch.amax((2, 3), keepdim=True)


for step, (batch, label) in enumerate(zip(images, labels, strict=False)):
    loss = nn.functional.cross_entropy(model(normalise(batch)), label)
    if not torch.isfinite(loss):
        print("skipped", step)
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 4 == 0:
        print(step, f"{loss.item():.6f}")

model.eval()
with torch.no_grad():
    print("accuracy", (model(normalise(images[0])).argmax(1) == labels[0]).float().mean().item())
torch.save(model.state_dict(), "model.pt")
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
