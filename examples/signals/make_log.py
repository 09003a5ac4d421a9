"""Print a made-up accelerometer log: three people who sit, walk and run, at about 50 readings a second.

Usage: python make_log.py [SEED] > wrist.csv
"""

import sys

import numpy as np

random = np.random.default_rng(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
print("user,timestamp,x,y,z,activity")
for user in "ann", "bo", "cy":
    start = 1_767_225_600.0
    for activity, swings, strength in ("sitting", 0.3, 0.05), ("walking", 1.0, 0.4), ("running", 2.5, 0.6):
        times = np.cumsum(random.normal(0.02, 0.001, 2000))
        angles = 2 * np.pi * swings * random.uniform(0.9, 1.1) * times[:, None] + random.uniform(0, 6, 3)
        readings = strength * np.sin(angles) + random.normal([0, 0, 1], 0.05, angles.shape)
        for time, (x, y, z) in zip(start + times, readings, strict=True):
            print(f"{user},{time * 1000:.0f},{x:.3f},{y:.3f},{z:.3f},{activity}")
        start += 100
