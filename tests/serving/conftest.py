import numpy as np
import pytest

import swin_deploy
from swin_deploy.bundle.store import open_bundle
from tests.whole.tiny import Tiny

KINDS = ("classifier", "segmenter")


class WithPatient(Tiny):
    """Two classes, of which `gain` times `patient` all but decides."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, image, patient, gain):
        scores = self.head(self.features(image)).permute(0, 3, 1, 2)[:, :2].tanh() + gain * patient[..., None, None]
        return scores.mean((2, 3)) if self.kind == "classifier" else scores


@pytest.fixture(scope="session")
def with_inputs(shared_folder):
    """with_inputs(kind) exports a model that needs `patient` for each image, and whose `gain` is fixed at 1."""

    def bundle(kind):
        def export(folder):
            swin_deploy.export(
                WithPatient(kind),
                folder / "bundle",
                outputs="model",
                task="segmentation" if kind == "segmenter" else None,
                size=16,
                batch="1:2:4",
                labels=["benign", "malignant"],
                example_inputs={"patient": np.float32([[0.3, 0.4]]), "gain": np.array(1, np.float32)},
                per_image_inputs="patient",
                fixed_inputs="gain",
            )

        return open_bundle(shared_folder(("with inputs", kind), export) / "bundle")

    return bundle
