import pytest

from ssl3d.data import open_dataset


@pytest.fixture
def stored(workspace):
    """The clouds of a split by name, each with its `class`, and its `original` points with Y up."""

    def read(name, split):
        dataset = open_dataset(workspace, name)
        batch = {field: values.numpy() for field, values in dataset.read(split, dataset.info.fields).items()}
        clouds = {}
        for row, key in enumerate(dataset.names(split)):
            cloud = clouds[key] = {field: values[row] for field, values in batch.items()}
            cloud["original"] = cloud["points"].astype(float) * cloud["scale"] + cloud["centre"]
            if "label" in cloud:
                cloud["class"] = dataset.info.classes[cloud["label"]]
        return clouds

    return read
