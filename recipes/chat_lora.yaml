# Tunes SmolLM2 with LoRA on chats, one object with `messages` a line. Pass data.path=FILE.
task: language_model
data: {type: jsonl, path: chats.jsonl, eval_fraction: 0.1, batch_size: 4}
network: {type: pretrained, name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 256}
optimizer:
  type: AdamW
  learning_rate: {type: cosine, max_lr: 0.001, warmup_steps: 3}
train: {epochs: 1, lora: {rank: 8}, clip_norm: 1.0}
