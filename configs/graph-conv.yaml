# tuner run --config configs/graph-conv.yaml
# Add --size large, or --data FILE for your own instance.
workload: graph-conv
# The padded layout is left out: on a graph with hubs it is many times slower than any other.
tuneBuildRoutes: |
  -workload:layout=[buckets|heavy|edges|online]
  -workload:growth=*
  -workload:piece=*
  -workload:contract=*
tuningSearch: adaptive
maxTrials: 20
accuracyAlgorithm: relL2
accuracyThreshold: 1e-5
