"""The peer: Hirschberg's knapsack in plain NumPy. As a command, it solves a file in Pisinger's format."""

import sys

import numpy as np


def hirschberg(values, weights, capacity):
    dtype = np.int32 if sum(values) < 2**31 else np.int64

    def last_row(items, room):
        row = np.zeros(room + 1, dtype)
        for item in items:
            if (weight := weights[item]) <= room:
                np.maximum(row[weight:], row[: room + 1 - weight] + values[item], out=row[weight:])
        return row

    def choose(items, room):
        if len(items) == 1 or not room:
            return [item for item in items if weights[item] <= room]
        left, right = items[: len(items) // 2], items[len(items) // 2 :]
        share = int(np.argmax(last_row(left, room) + last_row(right, room)[::-1]))
        return choose(left, share) + choose(right, room - share)

    return choose(range(len(values)), capacity)


if __name__ == "__main__":
    (count, capacity), *items = np.loadtxt(sys.argv[1], int).tolist()
    values, weights = zip(*items, strict=True)
    print(sum(values[item] for item in hirschberg(values, weights, capacity)))
