"""A user's plugins as files, which a test can edit and then meet as a new process would."""

import importlib
import sys

from ssl3d.core import plugins
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation import TASKS, records

NET = '''
"""A user's encoder."""
import torch
from ssl3d.encoders import ENCODERS, Encoder, EncoderSettings, Encoding, Level
from ssl3d.layers import max_over, mlp

class NetSettings(EncoderSettings):
    def build(self):
        return Net(self)

class Net(Encoder):
    def __init__(self, settings):
        super().__init__(settings, pooled_width=8, level_widths=(8,))
        self.layers = mlp(3, 8)

    def forward(self, points):
        from users_helper import bend

        features = self.layers(bend(points))
        return Encoding(max_over(features), levels=(Level(points, features),))

ENCODERS.add("net", NetSettings)
'''
HELPER = "def bend(points):\n    return points + {} * points.square()\n"
# Its score moves with any change to the weights, the data or the code, as an accuracy would not.
TASK = """
from ssl3d.evaluation import TASKS, Task
from ssl3d.evaluation.features import features_of

class Mean(Task):
    def run(self, evaluation):
        return {{"metrics": {{"mean": float(features_of(evaluation, evaluation.test_shapes()).mean()) + {}}}}}

TASKS.add("mean", Mean)
"""


class PluginFiles:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("SSL3D_PLUGINS", "users_net,users_task")
        self.edit(users_net=NET, users_helper=HELPER.format(0), users_task=TASK.format(0))

    def edit(self, **texts):
        for name, text in texts.items():
            path = self.folder / f"{name}.py"
            path.parent.mkdir(exist_ok=True, parents=True)
            path.write_text(text)
        self.unload()

    def unload(self):
        for modules in (sys.modules, plugins._sources):
            for name in [name for name in modules if name.startswith("users_")]:
                del modules[name]
        ENCODERS._entries.pop("net", None)
        TASKS._entries.pop("mean", None)
        for remembered in (records._read, records._resolve, records._encoder):
            remembered.cache_clear()
        importlib.invalidate_caches()
