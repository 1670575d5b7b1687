"""FedAvg: the plan, the rounds that follow it, and the ledger that pays for them."""
