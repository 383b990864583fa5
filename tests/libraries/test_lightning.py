"""Lightning knows no npu, so on Ascend too its users write an accelerator like this one."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from libraries.checks import assert_as_accurate, assert_close


class NPUAccelerator(Accelerator):
    def setup_device(self, device):
        torch.npu.set_device(device)

    def teardown(self):
        torch.npu.empty_cache()

    @staticmethod
    def parse_devices(devices):
        return list(range(devices)) if isinstance(devices, int) else devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("npu", index) for index in devices]

    @staticmethod
    def auto_device_count():
        return torch.npu.device_count()

    @staticmethod
    def is_available():
        return torch.npu.is_available()

    @staticmethod
    def name():
        return "npu"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(144, 3)
        )
        self.losses, self.seen = [], set()

    def training_step(self, batch):
        logits = self.layers(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.losses.append(loss.item())
        self.seen.add((logits.device.type, logits.dtype))
        return loss

    def validation_step(self, batch):
        self.log("validation", F.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def fit(device, folder, precision=None, epochs=2, resume=None):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(32, 1, 8, 8), torch.arange(32) % 3), 8)
    options = {"plugins": [MixedPrecision(precision, device)] if precision else []}
    if device == "npu":
        options |= {"accelerator": NPUAccelerator(), "strategy": SingleDeviceStrategy("npu:0")}
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=epochs,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model := Classifier(), loader, loader, ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    dtype = {None: torch.float32, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
    assert model.seen == {(device, dtype[precision])}
    return [*model.losses, trainer.callback_metrics["validation"].item()]


def test_fit_follows_the_cpu(reference, tmp_path):
    assert_close(*reference.both(fit, tmp_path))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_fit_in_mixed_precision(reference, tmp_path, precision):
    rival, exact = reference.cpu(fit, tmp_path, "bf16-mixed"), reference.cpu(fit, tmp_path)
    assert_as_accurate(fit("npu", tmp_path, precision), rival, torch.tensor(exact))


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path):
    whole, first = fit("npu", tmp_path), fit("npu", tmp_path, epochs=1)
    assert first[:-1] + fit("npu", tmp_path, resume=tmp_path / "last.ckpt") == whole
