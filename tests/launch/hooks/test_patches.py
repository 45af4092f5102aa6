"""What the hooks wrap still works for the script, and for other libraries that wrap it."""

import copy
from types import SimpleNamespace

from support.runs import one_thread_on_loopback

from stepscope.launch.hooks import ray


def test_a_kept_generate_method_can_still_be_copied():
    class Model:
        def generate(self, prompt):
            return prompt * 2

    ray.watch_generation(SimpleNamespace(GenerationMixin=Model))
    assert copy.deepcopy(Model().generate)("ab") == "abab"


def test_a_backend_that_torch_loads_keeps_its_own_init_process_group(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vendor-1.dist-info").mkdir()
    (tmp_path / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    (tmp_path / "vendor-1.dist-info/entry_points.txt").write_text(
        "[torch.backends]\nvendor = vendor:load\n"
    )
    (tmp_path / "vendor.py").write_text(
        "def load():\n"
        "    import torch.distributed\n"
        "    torch.distributed.init_process_group = lambda: open('joined', 'w').close()\n"
    )
    (tmp_path / "train.py").write_text("import torch\ntorch.distributed.init_process_group()\n")

    cli("run", "--out", "run", "--", "train.py", env=one_thread_on_loopback())

    assert (tmp_path / "joined").exists()
