"""Speed and memory, as ratios beside the peers on the same cores in one run."""
