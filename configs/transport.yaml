# tuner run --config configs/transport.yaml
# Add --size large, or --data FILE for your own instance.
workload: transport
tuneBuildRoutes: -workload:.*=*
tuningSearch: adaptive
maxTrials: 20
accuracyAlgorithm: relL2
accuracyThreshold: 1e-5
