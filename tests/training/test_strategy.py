"""Which engine is chosen, how ranks divide a step, and what a user's DeepSpeed file may say."""

import json
import threading

import pytest
import torch
from tiny import ALONE, RUN

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.training import EngineSettings, RunSettings, TrainSettings, checkpoints
from ssl3d.training.strategy import Machine, choose_strategy

H100, SMALL_CARD = 80 * 2**30, 16 * 2**30
FOR_ANOTHER_TRAINER = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": False, "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": 5e5,
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
    },
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "steps_per_print": 2000,
}


@pytest.mark.parametrize(
    ("encoder", "machine", "given", "chosen"),
    [
        ("transformer", Machine(True, H100), {}, ("flat", 0, "fp32", False)),
        ("transformer", Machine(True, H100, 8, 2), {}, ("flat", 0, "bf16", False)),
        ("transformer-base", Machine(True, H100, 4, 1), {}, ("flat", 0, "bf16", False)),
        ("transformer-base", Machine(True, H100, 8, 2), {"exchange": "fp32"}, ("module", 0, "fp32", False)),
        ("transformer-giant", Machine(True, H100, 8, 1), {}, ("module", 0, "bf16", False)),
        ("transformer-giant", Machine(True, 24 * 2**30, 8, 1), {}, ("module", 1, "bf16", False)),
        ("transformer-giant", Machine(True, SMALL_CARD, 8, 1), {}, ("module", 2, "bf16", False)),
        ("transformer-giant", Machine(True, 8 * 2**30, 8, 1), {}, ("module", 3, "bf16", False)),
        ("transformer-giant", Machine(True, SMALL_CARD), {}, ("module", 1, "fp32", True)),
        ("transformer-giant", Machine(True, SMALL_CARD), {"name": "ddp"}, ("module", None, "fp32", False)),
        ("transformer", Machine(False, H100), {}, ("flat", None, "fp32", False)),
        ("transformer", Machine(False, H100, 2, 2), {}, ("module", None, "fp32", False)),
        ("transformer", Machine(False, H100), {"offload": True}, ("module", 1, "fp32", True)),
        ("transformer", Machine(False, H100), {"config": FOR_ANOTHER_TRAINER}, ("module", 3, "fp32", True)),
    ],
)
def test_the_default_is_the_fastest_that_fits(encoder, machine, given, chosen):
    with torch.device("meta"):
        objective = RunSettings.read({"encoder": encoder, "pretext": "mae", "dataset": "any"}).build()
    on_gpu = {"bf16": machine.gpu, "graph": machine.gpu}
    assert choose_strategy(EngineSettings.parse(given), objective, machine, **on_gpu)[:4] == chosen


@pytest.mark.parametrize("ranks", range(1, 13))
@pytest.mark.parametrize("micro_batch", [12, 18, 36])
def test_any_ranks_take_every_cloud_once_and_weigh_it_alike(ranks, micro_batch):
    settings = TrainSettings(steps=1, batch_size=36, micro_batch_size=micro_batch)
    parts = [settings.division(rank, ranks) for rank in range(ranks)]
    weights = [
        (
            place * micro_batch + row,
            own.loss_weight / len(own.own_clouds) / len(own.own_micro_batches) / ranks,
        )
        for own in parts
        for place in own.own_micro_batches
        for row in own.own_clouds
    ]
    assert sorted(weights) == [(cloud, pytest.approx(1 / 36)) for cloud in range(36)]
    seeds = [seed for own in parts for seed in own.seeds(0, 0)]
    assert len(set(seeds)) == len(seeds)


def test_ranks_that_cannot_divide_a_step_are_refused():
    settings = TrainSettings(steps=1, batch_size=12, micro_batch_size=3)
    settings.check_ranks(8, whole_batch=True)
    with pytest.raises(BadInput, match=r"cannot accumulate.*a multiple of 4 ranks"):
        settings.check_ranks(6, whole_batch=True)
    with pytest.raises(BadInput, match="each needs a cloud"):
        settings.check_ranks(5)


def test_a_file_for_another_trainer_tunes_the_same_run(cli, tmp_path):
    (file := tmp_path / "zero3.json").write_text(json.dumps(FOR_ANOTHER_TRAINER), "utf-8-sig")
    run = "pretrain", "encoder=transformer", "pretext=jepa", *RUN, "train.steps=3", "monitor.every=2"
    plain, tuned = cli(*run), cli(*run, f"engine.config={file}", "--rerun")
    assert (tuned["id"], tuned["loss"]) == (plain["id"], pytest.approx(plain["loss"], rel=1e-4))
    assert tuned["metrics"].keys() == plain["metrics"].keys()
    assert list(tuned["environment"]["engine"].values()) == ["deepspeed", "module", 3, "fp32", True]


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ({"gradient_clipping": 1.0}, {}, "'gradient_clipping'.*use train.clip"),
        ({"bf16": {"enabled": True}}, {}, "use train.precision"),
        ({"train_batch_size": 64}, {}, "use train.batch_size"),
        ({"optimizer": {"type": "Lamb", "params": {"lr": "auto"}}}, {}, "'optimizer.type'"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, {}, "use train.lr"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, {}, "is not known to leave"),
        ({"zero_optimization": {"stage": 4}}, {}, "Bad value 4"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, {}, "'none' or 'cpu'"),
        ({"zero_optimization": {"stage": 2}}, {"zero": 3}, "contradicts"),
        ({}, {"name": "ddp"}, "engine=deepspeed"),
        ([], {}, "JSON object"),
        ("{stage: 3}", {}, "cannot be read as JSON"),
    ],
)
def test_a_file_that_would_change_the_experiment_is_refused(tmp_path, content, more, message):
    (file := tmp_path / "a.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(BadInput, match=message):
        EngineSettings.parse({"config": str(file), **more}, "engine")


def test_saving_waits_for_the_copy_alone_and_a_failed_write_is_reported(tmp_path, monkeypatch):
    may_write, save_file = threading.Event(), checkpoints.save_file
    monkeypatch.setattr(checkpoints, "save_file", lambda *given: may_write.wait(60) and save_file(*given))
    saver, weights = checkpoints.Checkpoints(tmp_path, None, ALONE), torch.ones(4)
    saver.save(1, {"weights": weights}, is_sharded=False)
    weights += 1
    assert saver.newest_whole() == 0
    may_write.set()
    saver.wait()
    saver.load(saver.newest_whole()).read_whole("weights", weights)
    assert weights.tolist() == [1] * 4

    monkeypatch.setattr(checkpoints, "save_file", lambda x, _, more: save_file(x, tmp_path / "no/file", more))
    saver.save(2, {"weights": weights}, is_sharded=False)
    saver.close()
    with pytest.raises(WorkFailed, match="Cannot write"):
        saver.is_due(3)
