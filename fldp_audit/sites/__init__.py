"""The sites' side of FedAvg: what holds rows, and the one door out of it."""
