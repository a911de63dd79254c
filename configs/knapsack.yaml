# tuner run --config configs/knapsack.yaml
# Add --size large, or --data FILE for your own instance.
workload: knapsack
tuneBuildRoutes: -workload:.*=*
tuningSearch: mixed-fast
# Rows are integers, so a route must give exactly the reference's.
accuracyAlgorithm: lInf
accuracyThreshold: 0
