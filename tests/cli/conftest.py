import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from relayq.cli import main
from tests import onnx_models


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_models.classifier(classes=1000), "net.onnx")
    rng = np.random.default_rng(0)
    Path("photos/more").mkdir(parents=True)
    for name, mode in {"a.jpg": "RGB", "B.JPEG": "L", "more/c.png": "RGBA", "more/d.GIF": "P"}.items():
        Image.fromarray(rng.integers(0, 256, (20, 30, 3), "uint8")).convert(mode).save(f"photos/{name}")
    for stray in ("labels.txt", "._a.jpg", "broken.jpg"):
        Path("photos", stray).write_text("stray")


@pytest.fixture
def relayq_command(capsys):
    def run(line, status=0):
        try:
            assert main(shlex.split(line)) == status, capsys.readouterr().err
        except SystemExit as stop:
            assert stop.code == status
        return capsys.readouterr()

    return run
