# What `mstrain parity` runs by default: each packaged config, in float32 and in float16.
configs:
  - ../digits.yaml
  - fashion_shapes.yaml
  - ../fused_momentum.yaml
  - ../high_order.yaml
  - ../lars.yaml
  - ../loss_in_network.yaml
  - ../loss_scale.yaml
  - ../mixed_cells.yaml
  - ../mixed_precision.yaml
  - ../momentum.yaml
  - ../rate_list.yaml
  - ../rate_list_loss_scale.yaml
  - ../several_outputs.yaml
  - ../sharded_lars.yaml
  - ../sharded_loss_scale.yaml
  - ../sharded_momentum.yaml
  - ../sharded_rate_list.yaml
  - ../sharded_rate_list_loss_scale.yaml
compare: [graph-vs-pynative, graph-vs-reference, amp-vs-fp32, cpu-vs-gpu, sharded-vs-single]
optional: [cpu-vs-gpu, sharded-vs-single]
steps: 5
matrix:
  amp: [O0, O2]
exclude:
  - {compare: amp-vs-fp32, amp: O0}
  # On one device these are the configs of the same name without `sharded_`.
  - compare: [graph-vs-pynative, graph-vs-reference, amp-vs-fp32, cpu-vs-gpu]
    config:
      - ../sharded_lars.yaml
      - ../sharded_loss_scale.yaml
      - ../sharded_rate_list.yaml
      - ../sharded_rate_list_loss_scale.yaml
  # On several, their sharded twins divide the batch too, and the weight as well.
  - compare: sharded-vs-single
    config: [../lars.yaml, ../loss_scale.yaml, ../rate_list.yaml, ../rate_list_loss_scale.yaml]
