# Burgers' equation, learnt from the equation alone. The relative L2 error is sqrt(1 - r2).
plugins: [burgers.py]
data: {type: burgers, samples: 3072, batch_size: 3072}
network:
  type: BurgersSolution
  network:
    - type: Sequential
      repeat: 5
      layers: [{type: Dense, out_channels: 24, weight_init: xavier_normal}, Tanh]
    - {type: Dense, out_channels: 1}
loss: MeanSquaredResidual
optimizer: {type: LBFGS, history: 100}
train: {steps: 15000}
