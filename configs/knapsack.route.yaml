# Written by `tuner run --saveRoute`, for `tuner check`. Paths are relative to this file.
format_version: 1
route: -ort:threads=1 -workload:shift=pad
default_route: -ort:threads=1
settings:
  workload: knapsack
  size: small
  backend: onnxruntime
  tuneBuildRoutes: -ort:threads=1 -workload:shift=[gather|pad]
  accuracyAlgorithm: lInf
  accuracyThreshold: 0.0
  warmUp: 50.0
  duration: 0.3
measured:
  verdict: faster
  speedup: 2.7759
  interval:
  - 2.7201
  - 2.8328
  error: 0.00731
  time_ms: 0.92808
  default_time_ms: 2.5762
  trial_seconds: 0.5
  loss:
    next_row: 0.0
fingerprint:
  back end: onnxruntime
  back end version: 1.32.0
  device: AMD EPYC (2 cores, AVX2)
  knob list: sha256:53236c0ee82454feb6f74a29ba6b2397b3d274a9eb3c4a99908e4e2eb18d9c28
