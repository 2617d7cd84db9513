from pathlib import Path

import numpy as np
import pytest

import ssl3d
from ssl3d.data import open_dataset
from ssl3d.features import extraction


def test_a_folder_is_ranked_by_cosine_and_drawn(cli, models, folder):
    answer = cli("search", models.encoder, folder / "a.npy", "--in", folder)
    assert [Path(match["name"]).name for match in answer["matches"]] == ["a.npy", "c.ply", "b.xyz"]
    a, b, _ = ssl3d.embed(models.encoder, folder).features
    assert answer["matches"][2]["similarity"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    assert Path(answer["picture"]).exists()
    assert cli("search", models.encoder, folder / "a.npy", "--in", folder) == answer


def test_only_new_and_changed_files_are_encoded(workspace, models, folder, monkeypatch):
    counts, real = [], extraction.pooled_features
    monkeypatch.setattr(
        extraction, "pooled_features", lambda encoder, x: counts.append(len(x)) or real(encoder, x)
    )
    query = np.loadtxt(folder / "b.xyz")

    def found(**options):
        counts.clear()
        matches = ssl3d.search(models.encoder, query, folder, workspace=workspace, **options)
        alike = {Path(match.name).name for match in matches if match.similarity > 0.99999}
        return alike, len(matches), sum(counts) - 1

    assert found() == ({"b.xyz"}, 3, 3)
    assert found() == ({"b.xyz"}, 3, 0)
    np.save(folder / "a.npy", 2 * query)
    assert found() == ({"a.npy", "b.xyz"}, 3, 1)
    assert found() == ({"a.npy", "b.xyz"}, 3, 0)
    (folder / "b.xyz").unlink()
    (folder / "empty.obj").touch()
    assert found(skip_bad=True) == ({"a.npy"}, 2, 0)


def test_a_dataset_is_searched_in_all_its_splits(workspace, models):
    dataset = open_dataset(workspace, "simpleshape-20")
    matches = ssl3d.search(models.classifier, np.eye(3), "simpleshape-20", top=99, workspace=workspace)
    assert [match.similarity for match in matches] == sorted(
        (match.similarity for match in matches), reverse=True
    )
    assert {(match.split, match.name, match.label) for match in matches} == {
        (split, name, dataset.info.classes[label])
        for split in ("train", "test")
        for name, label in zip(dataset.names(split), dataset.labels(split), strict=True)
    }


def test_a_packed_file_finds_itself(cli, models, folder):
    cli("data", "pack", folder, "--no-classes", "--name", "own")
    best = cli("search", models.encoder, folder / "b.xyz", "--in", "own", "--top", 1)["matches"]
    assert len(best) == 1 and best[0]["name"].startswith("b") and best[0]["similarity"] == pytest.approx(1)


def test_bad_requests_are_refused(cli, models, folder):
    search = "search", models.encoder
    assert "3 shapes" in cli(*search, folder, "--in", folder, status=2)
    assert "no file or folder" in cli(*search, folder / "b.xyz", "--in", folder / "absent", status=2)
    assert "Unknown dataset" in cli(*search, folder / "b.xyz", "--in", "absent", status=2)
    assert "1 or more" in cli(*search, folder / "b.xyz", "--in", folder, "--top", 0, status=2)


def test_new_files_stand_like_the_packed_ones(cli, models, folder):
    for name, axis in (("along x", 0), ("along z", 2)):
        (folder / "rods" / name).mkdir(parents=True)
        for seed in range(6):
            rod = np.random.default_rng(seed).uniform(-1, 1, (99, 3)) * np.roll([1, 0.1, 0.1], axis)
            np.save(folder / "rods" / name / f"{seed}.npy", rod)
    cli("data", "pack", folder / "rods", "--name", "rods", "--up", "z")
    query = folder / "rods" / "along z" / "0.npy"

    best = cli("search", models.classifier, query, "--in", "rods")["matches"][0]
    assert (best["name"], best["similarity"]) == ("along z/0.npy", pytest.approx(1))
    recipe = "train.steps=60", "train.batch_size=8", "train.lr=0.01"
    tuned = cli("evaluate", models.encoder, "task=finetune", "dataset=rods", *recipe)["path"]
    assert (
        ssl3d.predict(tuned, query)
        == ssl3d.predict(tuned, query, up="z")
        != ssl3d.predict(tuned, query, up="y")
    )
