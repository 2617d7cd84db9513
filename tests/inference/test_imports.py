import subprocess
import sys

SCRIPT = """
import sys
from ssl3d.cli.main import app

model, folder, workspace = sys.argv[1:]
for words in (
    ["embed", model, folder, "--out", f"{workspace}.npz"],
    ["predict", model, folder],
    ["search", model, f"{folder}/a.npy", "--in", folder],
):
    app([*words, "--workspace", workspace], standalone_mode=False)
training = {"ssl3d.training", "ssl3d.evaluation", "deepspeed", "accelerate", "mlflow", "sklearn", "umap"}
print("Imported:", *training & sys.modules.keys())
"""


def test_using_a_model_imports_nothing_that_trains(models, folder, tmp_path):
    command = [sys.executable, "-c", SCRIPT, models.classifier, folder, tmp_path / "workspace"]
    shown = subprocess.check_output(command, text=True)
    assert "Picture:" in shown and shown.splitlines()[-1] == "Imported:"
