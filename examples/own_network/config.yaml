# qfleet train examples/own_network/config.yaml --out runs/gated
preset: cartpole
network:
  kind: gated:GatedNetwork # the class GatedNetwork in gated.py, beside this file
  kwargs: {width: 64}
learner:
  threads: 1 # so small a network gains nothing from more
stop:
  score: 195
