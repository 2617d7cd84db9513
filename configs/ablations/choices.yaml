# The search behind `pretrained`: one short recipe, and then each choice changed alone.
# tools/compare_choices.py scores it on training shapes. It needs three datasets of its own:
#   for switch in repeats shells openings; do
#     ssl3d data generate composite $switch=true --count 25600 --name composite-$switch
#   done
encoder: {name: surfelnet, width: 64}
pretext: [{name: simclr, preset: small, mask: "off", rotate: none, stretch: 1.45, cut: 0.25, mirror: true}]
dataset: composite-100k
train: {steps: 400, batch_size: 64, lr: 3e-3, precision: bf16}
monitor: {every: 0}

grids:
  - {seed: [0, 1, 2]}
  - {encoder.width: 128}
  - {encoder.depth: 1}
  - {encoder.patches: 128, encoder.group_size: 8}
  - {encoder.anchors: 0}
  - {encoder.whitening: 0}
  - {pretext.stretch: [1.2, 1.8]}
  - {pretext.stretch: null, pretext.cut: 0, pretext.mirror: false, pretext.mask: patch, pretext.rotate: up}
  - {pretext.mirror: false}
  - {pretext.rotate: up}
  - {pretext.cut: 0}
  - {pretext.warp: 0.3}
  - {pretext.one_side: 0.3}
  - {pretext.holes: 0.5}
  - {pretext.clutter: 0.2}
  - {pretext.noise: 0}
  - {dataset: [composite-repeats, composite-shells, composite-openings, simpleshape-25600]}
  - {pretext.name: byol, pretext.momentum: 0.97}
  - {pretext: [{name: asymdsd, preset: small, rotate: none, stretch: 1.45, mirror: true}]}
  - {pretext: [{name: mae, preset: small}]}
  - {train.steps: 1600}
