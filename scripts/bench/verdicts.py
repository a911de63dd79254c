"""How often simulated sweeps of 20 routes end in each verdict: python -m scripts.bench.verdicts"""

from collections import Counter

from tests.standins.noisy_machine import simulate_sweep

SWEEPS = 500


def main() -> None:
    print("| One route's true gain | `faster`, that route | `faster`, another | `keep-default` | `unconfirmed` |")
    print("|---|---|---|---|---|")
    for gain in (0.0, 0.02, 0.03, 0.05):
        factors = [1.0] * 12 + [1 / (1 + gain)] + [1.0] * 7
        outcomes = [simulate_sweep(seed, factors) for seed in range(SWEEPS)]
        counts = Counter("right" if verdict == "faster" and time < 1 else verdict for verdict, time in outcomes)
        cells = " | ".join(str(counts[name]) for name in ("right", "faster", "keep-default", "unconfirmed"))
        print(f"| {gain:.0%} | {cells} |")


if __name__ == "__main__":
    main()
