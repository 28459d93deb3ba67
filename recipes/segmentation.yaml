# A U-Net on a folder of images and a folder of masks with the same names.
task: segmentation
data:
  type: image_folder
  path: images
  masks: masks
  batch_size: 16
  augment: [flip, normalize]
network: unet
optimizer:
  type: AdamW
  learning_rate: {type: cosine, max_lr: 0.005, warmup_epochs: 1}
  weight_decay: 0.05
train: {epochs: 10}
