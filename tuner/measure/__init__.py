"""The jobs that prepare, build, check and time, and the one service through which they are asked for."""
