# Fine-tunes MiniLM on a table with the columns `text` and `topic`. Pass data.path=FILE.
task: classification
data: {type: csv, path: topics.csv, text: text, label: topic, batch_size: 32}
network: {type: pretrained, name: sentence-transformers/all-MiniLM-L6-v2, max_length: 128}
optimizer:
  type: AdamW
  learning_rate: {type: cosine, max_lr: 0.0001, warmup_steps: 20}
train: {epochs: 3}
