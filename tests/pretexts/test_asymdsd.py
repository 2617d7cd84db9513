import math

import torch
from tiny import boxes, pretext_over

from ssl3d.pretexts import masks
from ssl3d.pretexts.losses import centred_targets, distillation_loss


def test_a_prototype_that_every_cloud_prefers_earns_nothing():
    scores = 0.2 * torch.eye(4)
    targets = centred_targets(scores + torch.tensor([0.7, 0, 0, 0]), 0.04)
    assert targets.argmax(1).tolist() == [0, 1, 2, 3]
    assert distillation_loss(scores, targets, 0.1) < 0.5
    collapsed = centred_targets(scores[:1].expand(4, -1), 0.04)
    assert distillation_loss(scores, collapsed, 0.1) > math.log(4)


def test_the_visible_patches_are_a_few_blocks():
    torch.manual_seed(0)
    line = torch.arange(100.0)[None, :, None].expand(16, -1, 3)
    visible = masks.blocks_first(line, 3)[:, :30].sort().values
    assert (visible.diff() > 1).sum(1).max() == 2


def test_a_hidden_patch_learns_nothing_of_the_other_hidden_ones():
    objective = pretext_over("transformer", "asymdsd")
    tokens, centres, hidden = torch.randn(2, 3, 32), torch.randn(2, 3, 3), torch.randn(2, 5, 3)
    guess = objective.predictor(tokens, centres, hidden)
    torch.testing.assert_close(objective.predictor(tokens, centres, hidden[:, :1]), guess[:, :1])
    assert not torch.allclose(objective.predictor(tokens[:, :1], centres[:, :1], hidden), guess, atol=1e-3)


def test_the_student_sees_no_hidden_patch_and_the_teacher_no_small_crop():
    objective = pretext_over("surfelnet", "asymdsd", small_views=2)
    seen = {"student": [], "teacher": []}
    for sizes, encoder in zip(seen.values(), (objective.encoder, objective.teacher.network[0]), strict=True):
        encoder.lift.register_forward_pre_hook(lambda _, x, sizes=sizes: sizes.append(x[0].shape[1]))
    crops = objective.prepare(boxes())
    objective(crops)["loss"].backward()
    assert seen == {"student": [5, 5, 4, 4], "teacher": [16, 16]}
    assert all(parameter.grad is None for parameter in objective.teacher.parameters())
    crop = crops.large[0]
    assert torch.cdist(masks.take(crop.patches.centres, crop.hidden), crop.visible.centres).min() > 1e-4


def test_the_teachers_temperature_follows_the_progress_alone():
    objective, temperatures = pretext_over("transformer", "asymdsd"), []
    for progress in (0.9, 0, 0.15, 0.3):
        objective.after_step(progress)
        temperatures.append(round(objective.teacher_temperature.item(), 4))
    assert temperatures == [0.07, 0.04, 0.055, 0.07]
