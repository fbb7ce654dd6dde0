"""The smallest whole model, with any last step, and a check of its bundle against a freshly built module."""

import numpy as np
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.whole.eager.forward import call
from swin_deploy.support.sqnr import comparable, sqnr
from tests.models import randomised


class Tiny(nn.Module):
    """A convolution, one Swin block and a linear layer. `finish` gets scores of [batch, rows, columns, 4]."""

    def __init__(self, finish=None):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 4, 4)
        self.block = SwinTransformerBlock(16, 2, [4, 4], [2, 2])
        self.head = nn.Linear(16, 4)
        self.finish = finish or (lambda self, image, scores: scores.mean((1, 2)))
        randomised(self)

    def features(self, image):
        return self.block(self.stem(image).permute(0, 2, 3, 1))

    def forward(self, image):
        return self.finish(self, image, self.head(self.features(image)))


def export(model, folder, **options):
    return swin_deploy.export(model, folder / "bundle", **{"outputs": "model", "size": 32} | options)


def unseen_images(bundle, size=(32, 32)):
    """Black, white and synthetic images that no export has seen, normalised."""
    pixels = [np.zeros((*size, 3)), np.full((*size, 3), 255), *(dead_leaves(900 + i, size, 3) for i in range(3))]
    return normalise(np.stack(pixels).astype(np.float32), bundle.manifest.preprocessing)


def assert_right(bundle, build, size=(32, 32), least=80, **inputs):
    """Each image, alone and among others, gets what a new module gives for that image alone."""
    runner = swin_deploy.load(bundle, threads=1)
    images = unseen_images(bundle, size)
    rows = min(bundle.manifest.signature.batch.max, len(images))
    together = runner.run(images[:rows], **inputs)
    for index, image in enumerate(images):
        tensors = {name: torch.tensor(array) for name, array in {"pixel_values": image[None], **inputs}.items()}
        with torch.no_grad():
            wanted = call(build(), tensors, {})
        results = [runner.run(image[None], **inputs)]
        if rows > 1 and index < rows:
            results.append({name: output[index : index + 1] for name, output in together.items()})
        for outputs in results:
            for name, y in wanted.items():
                assert sqnr(*comparable(y.numpy()[None], outputs[name][None])) >= least, (name, index)
